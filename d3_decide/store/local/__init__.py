"""The store on this machine: places, locks, staging, listing and removal."""
