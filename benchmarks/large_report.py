"""Times a report of 50,000 results in Chromium. The results are those of a run file, under new names.

python benchmarks/large_report.py RUN
"""

import shutil
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from selenium import webdriver

from shardparity.reporting.report import write_report
from shardparity.results.run_file import Run

RESULTS, RESULTS_A_MODEL = 50_000, 20

if __name__ == "__main__":
    run = Run.read(Path(sys.argv[1]))
    numbered = zip(range(RESULTS), cycle(run.results))
    results = [each.model_copy(update={"id": str(n), "model": f"Model{n // RESULTS_A_MODEL}"}) for n, each in numbered]
    options = webdriver.ChromeOptions()
    options.add_argument("--headless")
    options.add_argument("--no-sandbox")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with tempfile.TemporaryDirectory() as folder, webdriver.Chrome(options, service) as browser:
        page = Path(folder, "report.html")
        steps = {
            "write": lambda: write_report([replace(run, results=results)], page),
            "open": lambda: browser.get(page.as_uri()),
            "type one letter": lambda: browser.find_element("id", "search").send_keys("m"),
        }
        for name, step in steps.items():
            began = time.monotonic()
            step()
            print(f"{name}: {time.monotonic() - began:.2f} s")
        print(f"{page.stat().st_size / 2**20:.1f} MiB")
