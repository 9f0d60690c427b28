import csv
import io

from e2b_compat.tables import print_csv


def test_no_text_in_a_csv_can_become_a_formula_or_another_cell(capsys):
    texts = ["=1+1", "+1", "-1", "@A1", " =1", "\t=1", "a\r=1", 'a,"=1', "plain", -1.5]
    print_csv(["value"], [{"value": each} for each in texts])
    cells = [cell for [cell] in csv.reader(io.StringIO(capsys.readouterr().out))]
    assert cells == [
        "value",
        "'=1+1",
        "'+1",
        "'-1",
        "'@A1",
        "' =1",
        "\\t=1",
        "a\\r=1",
        'a,"=1',
        "plain",
        "-1.5",
    ]
