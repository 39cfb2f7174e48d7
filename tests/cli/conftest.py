import pytest

from planish.cli import main


@pytest.fixture
def planish_command(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, checks its exit status, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert (stop.value.code or 0) == status, printed
        return printed.out + printed.err

    return run
