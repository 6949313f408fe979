from moeq.display.text import labelled_lines, table


def test_a_table_keeps_a_checkpoints_names_as_text_and_wraps_none(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    name = "[bold]a[/bold] :smile: " + "x" * 200
    assert table([{"layer": name, "tp": [1, 2]}]).splitlines() == [f"{'layer':<{len(name)}}  tp", f"{name}  1, 2"]


def test_a_long_path_stays_beside_its_label():
    path = "/" + "x" * 200
    assert labelled_lines({"Source": f"{path} by gptq"}).splitlines() == [f"Source    {path}", " " * 12 + "by gptq"]
