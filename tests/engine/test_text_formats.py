import csv
import io

import pytest

from fastecb.engine.text_formats import as_csv


def cells(*row):
    return list(csv.reader(io.StringIO(as_csv(row, [row]), newline="")))


@pytest.mark.parametrize("blank", ["", "\t", "\r", "\n", " ", "\t \t", "\u00a0"])
@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-A1", "@SUM(A1)"])
def test_a_formula_stays_text_whatever_blanks_come_first(blank, formula):
    assert cells(blank + formula) == [[f"'{blank}{formula}"]] * 2


def test_other_cells_are_as_they_were():
    assert cells("mug", " a=b", -1.5, None)[1] == ["mug", " a=b", "-1.5", ""]
