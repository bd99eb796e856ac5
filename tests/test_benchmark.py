import pandas as pd
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from offtarget.benchmark import cpu
from offtarget.benchmark.workload import Bench, answer_lengths
from offtarget.cli import main
from offtarget.policy.fast.cpu_weights import Frozen


def test_the_workload_has_its_stated_size():
    assert answer_lengths().sum() == 117_230


def test_the_cpu_step_takes_the_studys_own_loop():
    row = cpu.timed(Bench(toy=True, repeats=1), "cpu_step", fast_path=True)
    assert (row["tokens"], row["repeats"]) == (8, 1)
    assert row["logprob_gap"] < 1e-4


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_products_of_the_cpus_sampler_are_counted(stored):
    layer = torch.nn.Linear(8, 5).requires_grad_(False).to(stored).float()
    with FlopCounterMode(display=False, custom_mapping=cpu._COUNTED) as counter:
        Frozen()([layer], torch.ones(3, 8))
    assert counter.get_total_flops() == 2 * 3 * 8 * 5


def test_a_toy_run_writes_its_rows_and_keeps_other_devices(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("name,implementation,seconds,peak_gib,device\nstep,offtarget,1,2,other\n")
    parts = "--only=kernels,smol,step,evaluation,short"
    assert main(["bench", "--toy", "--repeats=1", f"--out={path}", parts]) == 0
    table = pd.read_csv(path)
    assert list(table)[:5] == ["name", "implementation", "seconds", "peak_gib", "device"]
    assert (table["name"] == "step").sum() == 2
    rows = table.drop_duplicates("name").set_index("name")
    assert rows["tokens"]["evaluation"] == 2 * (-(-answer_lengths(4, 10) // 32)).sum()
    assert rows["tokens"]["smol_step"] == rows["tokens"]["smol_step_mask"] == 2 * 4 * 4
    short = table.query("name == 'short_step'").set_index("implementation")
    assert short["tokens"].to_dict() == dict.fromkeys(("offtarget", "plain", "trl"), 64 * 8)
    assert short["replayed"]["offtarget"] == 1
