"""Time and peak memory of `ffmcli convert`, with and without --hash, against two baselines.

Usage: python -m benchmarks.convert [ROWS]
"""

import sys
from pathlib import Path
from statistics import median

from benchmarks.convert_table import write_table
from benchmarks.measure import FFMCLI, Job, describe_hardware, open_runner, print_header, print_row

CONVERT = "$PYTHON -m ffmcli convert table.csv rows.ffm --label label"
COMMANDS = {
    "ffmcli convert": CONVERT,
    "ffmcli convert --hash 20": f"{CONVERT} --hash 20",
    "pandas": "$PYTHON $BENCHMARKS/convert_pandas.py table.csv rows.ffm",
    "csv and dict": "$PYTHON $BENCHMARKS/convert_stdlib.py table.csv rows.ffm",
}


def main(max_row_count: int) -> None:
    print(describe_hardware())
    print_header("Converter", "Rows", "Seconds", "Peak MB")
    with open_runner({FFMCLI: Path(sys.executable).parent}, Path(".bench")) as runner:
        for row_count in (max_row_count // 10, max_row_count):
            table_path = runner.scratch_directory / "table.csv"
            write_table(table_path, row_count)
            for title, command in COMMANDS.items():
                repeats = 5 if command.startswith(CONVERT) else 1
                runs = [runner.run(Job(command), {"table.csv": table_path}) for _ in range(repeats)]
                seconds, megabytes = (median(run[index] for run in runs) for index in range(2))
                print_row(title, f"{row_count:,}", f"{seconds:.2f}", f"{megabytes:.0f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
