import logging

from moeq import progress
from moeq.progress import progress_bar


def test_off_a_terminal_progress_is_whole_lines_in_the_log(caplog, capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_TO_FIRST_LINE", 0)
    with caplog.at_level(logging.INFO, "moeq"), progress_bar("Copying", 4000, done=1000) as bar:
        bar.update(1000)
    assert {message.partition(",")[0] for message in caplog.messages} == {"Copying: 50% of 4.00kB"}
    assert capsys.readouterr().err == ""


def test_the_log_gets_an_early_line_and_the_last(caplog, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_TO_FIRST_LINE", 0)
    with caplog.at_level(logging.INFO, "moeq"), progress_bar("Copying", 100) as bar:
        for _ in range(100):
            bar.update(1)
    assert [message.split()[1] for message in caplog.messages] == ["1%", "100%"]


def test_a_job_with_nothing_left_to_do_says_nothing(caplog):
    with caplog.at_level(logging.INFO, "moeq"), progress_bar("Copying", 4000, done=4000):
        pass
    assert caplog.messages == []
