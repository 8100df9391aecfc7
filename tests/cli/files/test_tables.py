"""Tables of numbers, as people and programs save them. Each is read rightly, or refused with its line."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

from triton_einsum import EinsumError
from triton_einsum.runtime.arrays.formats import table

from .test_containers import command
from .test_files import assert_same, folder, read, write  # noqa: F401

A = np.array([[1.5, -2.0, 3.0], [4.0, 5.25, 6.0]])
NAN = np.nan


def read_text(text, encoding="utf-8"):
    Path("a.csv").write_bytes(text.encode(encoding))
    return read("a.csv")


@pytest.mark.parametrize(
    "text",
    [
        "1.5, -2, 3\r4, 5.25, 6",
        "  1.5   -2.0 3e0\n\n\t4 5.25 +6  # a remark\n",
        "# savetxt\n% MATLAB\n1.5\t\N{MINUS SIGN}2\t0.3D+01\n4\t5.25\t6\n",
        "\ufeffRun 7\r\na;b;c\r\ns;m;m\r\n1.5;-2;3\r\n4;5.25;6\r\n",
        "Results, run 7\n1.5,-2,3\n4,5.25,6\n",
        "sep=;\n1.5;-2;3;\n4;5.25;6;\n",
        "Run 7,,,\n,,,\n,1.5,-2,3\n,4,5.25,6\n",
        ",0,1,2\n7,1.5,-2.0,3.0\n3,4.0,5.25,6.0\n",
        ",a,b,c\nrow,s,m,m\n0,1.5,-2,3\n1,4,5.25,6\n",
        ",a,b,c\n2024-01-01,1.5,-2.0,3.0\n2024-01-02,4.0,5.25,6.0\n",
        ",2019,2020,2021\nnorth,1.5,-2.0,3.0\nsouth,4.0,5.25,6.0\n",
        '"","i","j","k, l"\n"1","1.5",-2,3\n"2",4,5.25,6\n',
        ",Run #1,Run #2,Run #3\nrun #1,1.5,-2,3\nrun #2,4,5.25,6\n",
        "\t# of items\tb\tc\n0\t1.5\t-2\t3\n1\t4\t5.25\t6\n",
        "My data\n1.5 -2 3\n#7 8 9\n4 5.25 6\n",
        "time (s)  x1  x2\n1.5 -2 3\n4 5.25 6\n",
    ],
)
def test_one_table_in_many_forms(text):
    assert_same(read_text(text), A)


def test_a_header_in_another_encoding():
    assert_same(read_text("°C;µm;ä\n1.5;-2;3\n4;5.25;6\n", "cp1252"), A)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("j\n1\n2\n", [1, 2]),
        ("1,2\n", [[1, 2]]),
        ("0,1\n2,3\n", [[0, 1], [2, 3]]),
        ("nan,2,3\n4,,NA\n#N/A,8,9\n", [[NAN, 2, 3], [4, NAN, NAN], [NAN, 8, 9]]),
        ("a,b\n1,\n2,\n", [[1, NAN], [2, NAN]]),
        ("1,2,\n3,4,\n", [[1, 2], [3, 4]]),
        ('1\n""\n3\n', [1, NAN, 3]),
        (",a\n0,1.5\n1,\n", [1.5, NAN]),
        ('x\n""\n1.5\n', [NAN, 1.5]),
        (",a,b\n,1,2\n,3,4\n", [[1, 2], [3, 4]]),
        ("1.234;5\n0.25;6\n", [[1.234, 5], [0.25, 6]]),
        ("1\n# NOTE\n#2\n3\n", [1, 3]),
        ('""\n1.5\n""\n', [NAN, 1.5, NAN]),
        ("a,b\n,2\n3,4\n", [[NAN, 2], [3, 4]]),
        ("0\n0.5\n1\n", [0, 0.5, 1]),
        ("Spectrum\n400 2.5\n410 3.5\n", [[400, 2.5], [410, 3.5]]),
        ("error\n0.5\n#\n1.5\n#END\n", [0.5, 1.5]),
        ("Nd,ch:101\n1.5,2\n", [[1.5, 2]]),
        ("x, y\r\n1, 5\r\n2, 7\r\n", [[1, 5], [2, 7]]),
        ("True,FALSE\n", [[1, 0]]),
        ("(1+2j) 3-4i 5\n", [[1 + 2j, 3 - 4j, 5]]),
    ],
)
def test_shapes_gaps_and_dtypes(text, wanted):
    assert_same(read_text(text), np.array(wanted))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("1,2,3\n4,5,6\n7,8\n", "line 3: it has 2 cells, but line 1 has 3"),
        ("a;b\n1,5;2,5\n3,5;4\n", "line 2: '1,5' has a decimal comma"),
        ("1,5;2,5\n3;4\n", "line 1: '1,5' has a decimal comma"),
        ("1\n2,5\n", "line 2: '2,5' has a decimal comma"),
        ("1,5\t2\n", "line 1: '1,5' has a decimal comma"),
        ("value\n1,5\n2,25\n", "line 1: the header has 1 of the rows' 2 columns"),
        ("a,b\n1,5,2,5\n", "line 1: the header has 2 of the rows' 4 columns"),
        ("1,5\n2,05\n", "line 2: '2,05' may be one number"),
        ("1 500\n12 000\n", "line 2: '12 000' may be one number"),
        ('"1,234.5",2\n3,4\n', "line 1: '1,234.5' has .* thousands"),
        ("1 234\t5\n", "line 1: '1 234' has .* thousands"),
        ("1.234;5\n", "line 1: .* thousands"),
        ("USD 1.5\n2\n", "line 1: 'USD 1.5' is not a number"),
        ("1,x\n2,3\n", "line 1: 'x' is not a number"),
        ("$1,$2\n3,4\n", r"line 1: '\$1' is not a number"),
        ("1,2\n#DIV/0!,3\n", "line 2: '#DIV/0!' is not a number"),
        ("1,2\n1_0,3\n", "line 2: '1_0' is not a number"),
        ("name,a\nx,1\ny,2\n", "line 2: 'x' is not a number"),
        ("1,2\nTotal,3\n", "line 2: 'Total' is not a number"),
        ("1,2\n,\n3,4\n", "line 2: an empty row"),
        ("1\n\n3\n", "line 2: an empty row"),
        ("0,1\n0.5,2.0\n", "line 1: this may be a header or a row"),
        (",5,6\n0,1,2\n1,3,4\n", "line 1: this may be a header above an index"),
        ("a b\n1 0.5 2\n2 0.5 3\n", "line 1: the header has 2 of the rows' 3 columns"),
        (f"1\n{2**64}\n", "line 2: .* 64 bits"),
        (f"-1\n{2**63}\n", "line 2: .* 64 bits"),
        (f"1,\n{2**53 + 1},2\n", "would round"),
        ("a,b\n,\n2.5,3.5\n", "line 2: an empty row"),
        ("a;b\n1.5;2\n#N/D;4\n", "line 3: '#N/D' is not a number"),
        ("1\n#¡DIV/0!\n", "line 2: .* is not a number"),
        (",a,b\n% female,5.5,6.5\nage,8.5,9.5\n", "line 2: this may be a comment or a row"),
        (",2021,2022\n10,5.5,6.5\n20,7.5,8.5\n", "line 1: this may be a header above an index"),
        (",a,a,b\n,1,2,1\n0,5.5,6.5,7.5\n", "line 2: this has no label"),
        ("0,1,2\n5.5,6,7.5\n", "line 1: this may be a header or a row"),
        ("2023,2024\n5.5,6\n", "line 1: this may be a header or a row"),
        ("0 1\n5.5 6.5\n", "line 1: this may be a header or a row"),
        ("0\n1.5\n2.5\n", "line 1: this may be a header or a row"),
        ('"x"\n"1" 1.5\n"2" 3\n', "line 1: the header has 1 of the rows' 2 columns"),
        ("     a  b\n2  1.5  2\n5  3.0  4\n", "line 1: the header has 2 of the rows' 3 columns"),
        ("a,b\n-,-\n3,4\n", "line 2: '-' is not a number"),
        ("x\n?\n3\n", r"line 2: '\?' is not a number"),
        ("1,234.50\n2,345.75\n", "line 1: '1,234.50' may be one number"),
        ("Price, EUR\n1,5\n2,25\n", "line 2: '1,5' may be one number"),
        ("%%MatrixMarket matrix coordinate real general\n2 3 1\n1 1 1.5\n", "Matrix Market"),
        ("# Created by Octave 9.2.0\n# name: A\n 1 2\n", "Octave"),
        ("1.234,5\n12,25\n", "line 1: '1.234,5' may be one number"),
        ("1,5E-03\n2,25\n", "line 1: '1,5E-03' may be one number"),
        ("0;1;2\n5;6;7\n", "line 1: this may be a header or a row"),
        ('Run A\n""\n1.5\n', "line 2: this may be a gap or an empty row"),
        ('Run A\n""\nx\n1.5\n', "line 2: this may be a gap or an empty row"),
        ("0,1\r\n5,10\r\n7,200\r\n3,4\r\n", "line 1: this may be a header or a row"),
        ("x\nErr:502\n2\n", "line 2: 'Err:502' is not a number"),
        ("x\n∞\n2\n", "line 2: '∞' is not a number"),
        ("a,b\nERR,ND\n1.5,2\n", "line 2: 'ERR' is not a number"),
        ("x\n1.5\n########\n2\n", "line 3: this may be a comment or a row"),
        ("a;b\n1.5;1\n#HIÁNYZIK;2\n", "line 3: this may be a comment or a row"),
        ("a;b\n%15;1\n2;3\n", "line 2: this may be a comment or a row"),
        pytest.param("1;2\n" * 2000 + "1.234;5\n", "line 2001: .* thousands", id="late thousands"),
        ("x\n1 1.5\n2 2\n", "line 1: the header has 1 of the rows' 2 columns"),
        ("a b\n3 NA 9\n1 1.5 1\n", "line 1: the header has 2 of the rows' 3 columns"),
        (",,a,b\n0,1,1.5,2\n0,2,3.5,4\n", "line 1: the first 2 columns have no names"),
        ("a,b\n", "no row of numbers"),
    ],
)
def test_what_is_ambiguous_or_ragged(text, said):
    with pytest.raises(EinsumError, match=f"^a.csv.*{said}"):
        read_text(text)


@pytest.mark.parametrize(("mark", "end"), [("", "\r\n"), ("\ufeff", "\n"), ("", "\r")])
@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["1,5", "-2,25"], "'1,5' may be one number"),
        (["1,50", "2,25"], "'1,50' may be one number"),
        (["1,234", "12,500"], "'1,234' may be one number"),
        (["0,1,2", "5,6,7"], "this may be a header or a row"),
        (["2023,2024,2025", "5,6,7"], "this may be a header or a row"),
    ],
)
def test_doubtful_integers_are_refused_unless_they_may_be_our_own(lines, said, mark, end):
    wanted = np.array([x.split(",") for x in lines]).astype(int)
    write("own.csv", wanted)
    assert Path("own.csv").read_text().split() == lines
    assert_same(read("own.csv"), wanted)
    with pytest.raises(EinsumError, match=f"line 1: {said}"):
        read_text(mark + end.join(lines) + end)
    names = ",".join("abc"[: wanted.shape[1]])
    assert_same(read_text(mark + end.join([names, *lines])), wanted)


@pytest.mark.parametrize("rows", [[[1, 20], [3, 4]], [[1, -2], [3, 4]], [[0, 1, 2], [3, 4, 5]], [0, 5, 7]])
def test_integers_that_are_plain_are_read_as_windows_saves_them(rows):
    text = "".join(",".join(map(str, np.atleast_1d(x))) + "\r\n" for x in rows)
    assert_same(read_text("\ufeff" + text), np.array(rows))


def test_utf16_is_named():
    with pytest.raises(EinsumError, match="UTF-16"):
        read_text("1\t2\n", "utf-16")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("1,2.5\n,\n", "empty row on line 2"),
        ("a\n\n1\n", "empty row on line 2"),
        ("0,1,2\n5,6,7\n", "line 1 is read as a row"),
        ("1,5\n2,25\n", "'1,5' on line 1 is read as 2"),
        ("1.5,\n2,\n", "last column"),
        (",\n1.5,2\n", "empty row on line 1"),
        ("x\nWAHR\n2\n", "line 2 is passed over as a header"),
    ],
)
def test_a_doubtful_line_gets_a_warning(text, said):
    Path("a.csv").write_text(text)
    assert said in command("show", "a.csv").stderr


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt"])
@pytest.mark.parametrize(
    "array",
    [
        np.array([[0, 1], [2**63 - 1, -(2**63)]]),
        np.array([2**64 - 1, 0], np.uint64),
        np.array([[NAN, np.inf, -np.inf], [0.1, -0.0, 5e-324]]),
        np.array([[0.0, 1.0], [1e22, 1.234]]),
        np.array([[1j, complex(-0.0, -0.0)], [complex(NAN, np.inf), complex(0, NAN)]]),
        np.array([[True, False], [False, False]]),
    ],
    ids=lambda x: x.dtype.name,
)
def test_our_own_text_reads_back_exactly(array, suffix):
    write(f"a.{suffix}", array)
    assert_same(read(f"a.{suffix}"), array.astype(np.int64) if array.dtype == bool else array)


def test_a_long_table_from_a_pipe_whose_last_row_changes_its_dtype(monkeypatch):
    monkeypatch.setattr(table, "IN_MEMORY", 1000)
    wanted = np.arange(80_000.0).reshape(-1, 2)
    text = "".join(f"{a:.0f},{b:.0f}\n" for a, b in wanted) + "0.5,\n"
    os.mkfifo("x")
    threading.Thread(target=Path("x").write_text, args=(text,), daemon=True).start()
    assert_same(read("x"), np.vstack([wanted, [0.5, NAN]]))


def test_tables_in_globs_blocks_and_programs():
    write("t1.csv", A)
    write("t2.csv", 2 * A)
    assert_same(read("t?.csv[:,1]"), np.stack([A[1], 2 * A[1]]))
    command("eval", "s[i] = a[i,j]", "a=t1.csv", "-o", "s=t1.csv", "--device", "cpu")
    assert_same(read("t1.csv"), A.sum(1))


def test_a_table_takes_no_block():
    write("t.csv", A)
    with pytest.raises(EinsumError, match="takes no block"):
        write("t.csv[0]", A[0])
    assert os.listdir() == ["t.csv"]


def test_text_past_a_limit_is_refused(monkeypatch):
    Path("a.csv").write_text("1,2\n" * 2000)
    os.truncate("a.csv", 1 << 40)
    with pytest.raises(EinsumError, match="limit of 256"):
        read("a.csv")
    monkeypatch.setattr(table, "_LONGEST_LINE", 10)
    with pytest.raises(EinsumError, match="line 2: it is over the limit"):
        read_text("1\n" + "1," * 10)
