"""`d3 inspect`."""

import json
import random
import shutil
import subprocess
import sys
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from d3_decide.cli import graph_text, main
from d3_decide.errors import ModelError
from d3_decide.inspection import drawing, reading, summary
from d3_decide.inspection.flow import without_shortcuts

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
SVG = "{http://www.w3.org/2000/svg}"
ODD_NAME = 'a"b\\N <i>&lt; ż\x1b[2J\nend'


def vector(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 16])


def save(path, nodes, weights=(), inputs=None, **options):
    graph = helper.make_graph(nodes, "g", inputs or [vector("x")], [vector("y")], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), path, **options)
    return path


def relu_add(path, name="", **options):
    nodes = [helper.make_node("Relu", ["x"], ["r"], name), helper.make_node("Add", ["r", "b"], ["y"])]
    return save(path, nodes, [numpy_helper.from_array(np.ones(16, np.float32), "b")], **options)


def branching(path):
    def branch(operator):  # both use the same name for their result
        return helper.make_graph([helper.make_node(operator, ["r"], ["t"])], operator, [], [vector("t")])

    nodes = [
        helper.make_node("Relu", ["x"], ["r"]),
        helper.make_node("If", ["c"], ["i"], then_branch=branch("Sin"), else_branch=branch("Cos")),
        helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(np.float32([2]))),
        helper.make_node("Mul", ["i", "k"], ["y"]),
    ]
    return save(path, nodes, inputs=[vector("x"), helper.make_tensor_value_info("c", TensorProto.BOOL, [])])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        try:
            code = main(["inspect", *map(str, arguments)])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def picture(inspect, tmp_path):
    """Draws, and gives each box's lines by its first, and the arrows between those first lines."""

    def run(*arguments):
        code, _, err = inspect(*arguments, "--svg", tmp_path / "out.svg")
        assert code == 0, err
        groups = {"node": {}, "edge": {}}
        for group in ElementTree.parse(tmp_path / "out.svg").iter(f"{SVG}g"):
            lines = [text.text.replace("\xa0", " ") for text in group.iter(f"{SVG}text")]
            groups.get(group.get("class"), {})[group.findtext(f"{SVG}title")] = lines
        first = {key: lines[0].split("  (")[0] for key, lines in groups["node"].items()}
        arrows = {tuple(first[end] for end in edge.split("->")) for edge in groups["edge"]}
        return {first[key]: lines for key, lines in groups["node"].items()}, arrows

    return run


def test_a_two_node_graph(inspect, file):
    code, out, _ = inspect(relu_add(file), "--json", "--nodes", "--check")
    report = json.loads(out)
    assert (code, report["check"], report["opsets"]) == (0, {"model.onnx": None}, {"ai.onnx": 21})
    assert report["inputs"] == [{"name": "x", "type": "float32[n, 16]", "optional": False}]
    assert report["outputs"] == [{"name": "y", "type": "float32[n, 16]"}]
    assert report["operators"] == {"Relu": 1, "Add": 1}
    assert (report["weights"]["values"], report["weights"]["bytes"]) == (16, 64)
    assert [node["inputs"] for node in report["nodes"]] == [["x"], ["r", "b"]]
    assert "Relu=1, Add=1" in inspect(file)[1]
    assert "  r = Relu(x)\n  weight b: float32[16]\n  y = Add(r, b)\n" in inspect(file, "--text")[1]


def test_counts_and_listings_descend_into_subgraphs(inspect, file):
    report = json.loads(inspect(branching(file), "--json", "--nodes")[1])
    assert (report["node_count"], report["nodes_in_subgraphs"], report["weights"]["bytes"]) == (6, 2, 4)
    assert [node["operator"] for node in report["nodes"] if node["depth"]] == ["Cos", "Sin"]
    assert "    then_branch {\n      t = Sin(r)\n" in inspect(file, "--text")[1]
    assert "\n  If\n    Cos\n" in inspect(file, "--nodes")[1]


def test_four_bit_weights_count_half_a_byte(file):
    weight = helper.make_tensor("w", TensorProto.INT4, [11], [1] * 11)
    assert summary.summarise(reading.read(save(file, [], [weight])))["weights"]["bytes_by_type"] == {"int4": 6}


def test_a_model_shows_one_graph_and_checks_all(inspect, tiny_folder):
    code, out, _ = inspect(tiny_folder, "--json", "--check")
    report = json.loads(out)
    assert (code, report["model"]["stand_in"], report["outputs"][0]["name"]) == (0, True, "logits")
    assert report["check"] == {path.name: None for path in tiny_folder.glob("*.onnx")}
    assert list(json.loads(inspect(tiny_folder, "--json", "--check", "--graph", "vision")[1])["check"]) == [
        "vision.onnx"
    ]
    nodes = json.loads(inspect(tiny_folder, "--json", "--nodes", "--layer", 2)[1])["nodes"]
    assert {node["name"].split("/")[0] for node in nodes} == {"layers.2"}
    assert max(node["depth"] for node in nodes) >= 2


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["nano"], 1, "nano is not installed; run: d3 pull nano"),
        (["absent.onnx"], 1, "absent.onnx does not exist"),
        ([None, "--graph", "encoder"], 1, "no graph 'encoder'; it has decoder, "),
        ([None, "--nodes", "--layer", "9"], 1, "no layer or block '9'; its blocks are input, layers.0"),
        ([None, "--layer", "1"], 2, "--layer needs"),
        ([None, "--text", "--json"], 2, "--text goes with neither"),
        ([None, "--svg", "model.onnx"], 2, "ends in .svg"),
    ],
)
def test_refusals_name_the_cause(inspect, tiny_folder, arguments, code, message):
    result = inspect(*(argument or tiny_folder for argument in arguments))
    assert result[:2] == (code, "")
    assert message in result[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "not an ONNX file"), (b'{"a": 1}', "not an ONNX file"), (b"version https://git-lfs.github.com", "LFS")],
)
def test_other_files_are_refused(inspect, file, content, message):
    file.write_bytes(content)
    code, out, err = inspect(file)
    assert (code, out) == (1, "")
    assert message in err


def test_a_file_cut_anywhere_is_refused(file):
    whole = relu_add(file).read_bytes()
    for length in range(len(whole)):
        file.write_bytes(whole[:length])
        with pytest.raises(ModelError, match="cut short"):
            reading.read(file)


def test_a_damaged_file_is_refused_or_shown(file):
    whole, generator, shown = branching(file).read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[generator.randrange(len(whole))] = generator.randrange(256)
        file.write_bytes(damaged)
        try:
            found = reading.read(file)
        except ModelError:
            continue
        assert "\n".join(graph_text.summary_lines(summary.summarise(found)))
        assert "\n".join(graph_text.dump_lines(found, [node for node, _ in found.walk()]))
        assert drawing.draw(found).encode()
        reading.checker_fault(file)
        shown += 1
    assert 0 < shown < 400


@pytest.mark.parametrize("fault", ["missing", "cut short", "outside"])
def test_bad_external_data_warns_and_fails_the_check(inspect, file, fault):
    relu_add(file, save_as_external_data=True, size_threshold=0, location="the.data")
    assert inspect(file, "--check")[::2] == (0, "")
    if fault == "missing":
        file.with_name("the.data").unlink()
    elif fault == "cut short":
        file.with_name("the.data").write_bytes(bytes(63))
    else:
        file.write_bytes(file.read_bytes().replace(b"the.data", b"../.data"))
    code, out, err = inspect(file)
    assert code == 0 and "64 bytes" in out and f".data is {fault}" in err
    code, out, _ = inspect(file, "--check")
    assert code == 1 and f".data is {fault}" in out


def test_the_checker_can_fail(inspect, file):
    code, out, _ = inspect(save(file, [helper.make_node("Relu", ["nowhere"], ["y"])]), "--check")
    assert code == 1 and "FAILED" in out and "nowhere" in out


@pytest.mark.parametrize("option", ["--nodes", "--text", "--check", "--json"])
def test_names_stay_text_in_the_terminal(inspect, file, option):
    save(file, [helper.make_node(ODD_NAME, [ODD_NAME], ["y"], ODD_NAME)], inputs=[vector(ODD_NAME)])
    out = inspect(file, option)[1]
    assert "[2J\\nend" in out and "\x1b" not in out and "\nend" not in out


def test_missing_tools_are_named(inspect, file, tmp_path, monkeypatch):
    script = "import sys; sys.modules['onnx'] = None; from d3_decide.cli import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", script, "inspect", relu_add(file)], capture_output=True, text=True)
    assert result.returncode == 1 and "needs the 'convert' extra" in result.stderr
    monkeypatch.setattr(shutil, "which", lambda _: None)
    code, _, err = inspect(file, "--svg", tmp_path / "out.svg")
    assert code == 1 and "install graphviz" in err and not (tmp_path / "out.svg").exists()


def test_leaving_out_shortcuts_keeps_what_reaches_what():
    def closure(edges):
        steps = np.eye(8)
        steps[tuple(np.array(edges).T)] = 1
        return np.linalg.matrix_power(steps, 8) > 0

    assert without_shortcuts([0, 1, 2], [(0, 2), (0, 1), (1, 2)]) == [(0, 1), (1, 2)]
    for seed in range(50):
        edges = random.Random(seed).sample([(a, b) for a in range(8) for b in range(8) if a != b], 10)
        assert (closure(without_shortcuts(list(range(8)), edges)) == closure(edges)).all()


@needs_dot
def test_small_graphs_are_drawn_node_by_node(picture, file):
    assert picture(relu_add(file))[1] == {("x", "Relu"), ("Relu", "Add"), ("Add", "y")}
    through = {pair for name in ("Sin", "Cos") for pair in (("If", name), ("Relu", name), (name, "Mul"))}
    assert picture(branching(file))[1] == {("x", "Relu"), ("c", "If"), ("Mul", "y"), *through}


@needs_dot
def test_names_stay_text_in_the_picture(picture, file):
    boxes, _ = picture(relu_add(file, ODD_NAME + "\uffff"))
    assert boxes["Relu"] == ["Relu", 'a"b\\N <i>&lt; ż\\x1b[2J\\nend\ufffd']


@needs_dot
def test_the_decoder_is_a_chain_of_layers_and_one_opens(picture, tiny_folder):
    boxes, arrows = picture(tiny_folder)
    chain = ["embeddings", *(f"layers.{n}" for n in range(4)), "readout", "output", "logits"]
    extras = ("layers.3", "states"), ("readout", "last_state")
    assert {arrow for arrow in arrows if arrow[0] in chain} == {*pairwise(chain), *extras}
    assert len(boxes) < 20
    boxes, _ = picture(tiny_folder, "--layer", 2)
    assert {"from layers.1", "to layers.3", "delta_rule/LinearAttention_1"} <= set(boxes)


@needs_dot
@pytest.mark.parametrize(
    ("name", "blocks", "wanted"),
    [
        ("/net/layer.{}/act/Relu", ["net/layer.0", "net/layer.1"], "1"),
        ("", ["nodes.1-40", "nodes.41-80"], "nodes.41-80"),
    ],
)
def test_a_large_foreign_graph_is_drawn_as_blocks(picture, file, name, blocks, wanted):
    values = ["x", *map(str, range(79)), "y"]
    save(file, [helper.make_node("Relu", [values[n]], [values[n + 1]], name.format(n // 40)) for n in range(80)])
    assert picture(file)[1] == {("x", blocks[0]), tuple(blocks), (blocks[1], "y")}
    assert f"from {blocks[0]}" in picture(file, "--layer", wanted)[0]
