"""Comparing a model's answers with the published ones, with fp32's, with the CPU's and with an export's."""
