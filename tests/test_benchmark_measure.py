from benchmarks.measure import print_table


def test_a_table_keeps_its_columns_whatever_the_text(capsys):
    print_table([{"|u|": "a | b", "n": 1234, "x": [0.12345, 1234.5678]}])
    lines = ["", r"| \|u\| | n | x |", "|---|---|---|", r"| a \| b | 1,234 | 0.123, 1,235 |"]
    assert capsys.readouterr().out.splitlines() == lines
