"""The benchmark's arithmetic and workloads. Nothing here depends on how long anything takes."""

import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import gguf
import numpy as np
import pytest
from building import ROOT

import powerinfer2_lab as pl
from powerinfer2_lab.base.errors import DeviceError
from powerinfer2_lab.base.host import source_commit
from powerinfer2_lab.bench import cap, contender_scores, limits, measurement, planner_checks, suites
from powerinfer2_lab.bench.gguf_file import write_gguf
from powerinfer2_lab.bench.llama_bench import LlamaBench
from powerinfer2_lab.bench.measurement import Workload, measure_in_turn
from powerinfer2_lab.bench.synthetic import synthesize
from powerinfer2_lab.checkpoints.packing import PackWeights
from powerinfer2_lab.cli.main import main
from powerinfer2_lab.reporting.charts import scored_points
from powerinfer2_lab.reporting.reports import recorded, report_tables
from powerinfer2_lab.runtime.fitting import budget_plan
from powerinfer2_lab.text.samples import benchmark_questions, sample_prompts, sample_text

pytestmark = pytest.mark.slow


def test_contenders_alternate_and_take_medians():
    order, speeds = [], iter([1, 10, 9, 30, 2, 20])
    contenders = {name: lambda name=name: order.append(name) or {"decode_tok_s": next(speeds)} for name in "ab"}
    results, _ = measure_in_turn(contenders, 3)
    assert "".join(order) == "ababab" and [results[name]["decode_tok_s"] for name in "ab"] == [2, 20]


def test_a_contender_that_dies_does_not_take_the_others_results():
    def killed():
        raise DeviceError("killed")

    results, failures = measure_in_turn({"a": killed, "b": lambda: {"decode_tok_s": 1}}, 2)
    assert list(results) == ["b"] and failures == {"a": "killed"}


def test_a_slow_contender_runs_only_in_its_rounds():
    order = []
    contenders = {name: lambda name=name: order.append(name) or {"decode_tok_s": 1} for name in "ab"}
    measure_in_turn(contenders, 6, only_in={"a": [0, 3]})
    assert "".join(order) == "abbbabbb"


def test_a_model_that_fits_is_not_measured_under_a_cap(tiny):
    assert not suites.Bench(tiny, budget_plan(tiny, context=32), 1).short_of_memory


def test_ratios_are_to_the_baseline_at_its_best(tiny, monkeypatch):
    rows = {"slow": {"decode_tok_s": 2, "prefill_tok_s": 50}, "fast": {"decode_tok_s": 4, "prefill_tok_s": 10}}
    monkeypatch.setattr(suites.Bench, "baselines", lambda *_: {name: row.copy for name, row in rows.items()})
    ours = suites.against_baseline(suites.Bench(tiny, budget_plan(tiny, context=32), 1))["races"]["in memory"]["exact"]
    assert "draft_ratio" not in ours
    assert (ours["decode_ratio"], ours["prefill_ratio"]) == (ours["decode_tok_s"] / 4, ours["prefill_tok_s"] / 50)


@pytest.fixture
def pretended_cap(monkeypatch):
    monkeypatch.setattr(suites.Bench, "cap", lambda bench: 2**30)
    monkeypatch.setattr(Workload, "capped", lambda *_: nullcontext())


def test_a_draft_answers_every_question_in_one_load_and_meets_the_baseline_on_its_own(tiny, pretended_cap, monkeypatch):
    speeds = {"llama.cpp": 2, "llama.cpp, draft of 5": 5, "llama.cpp, Q2_K": 50}
    asked, launches = [], []

    def baselines(bench, work):
        asked.extend(work.questions)
        return {name: {"decode_tok_s": speed, "prefill_tok_s": 1}.copy for name, speed in speeds.items()}

    monkeypatch.setattr(suites.Bench, "baselines", baselines)
    monkeypatch.setattr(measurement, "launch", lambda *arguments: launches.append(1) or pl.launch(*arguments))
    bench = suites.Bench(tiny, budget_plan(tiny, offload=1, context=32, stream_clusters=1, draft="tiny"), 2)
    bench.rivals = {"llama.cpp, Q2_K": None}
    bench.decode_at_most(8)
    report = suites.against_baseline(bench, "capped")
    (results,) = report["races"].values()
    ours, plain = results["exact, with draft"], results["exact"]
    assert len(launches) == len(results) - len(speeds)
    assert asked == [bench.work.questions[0], bench.work.questions[12]]
    assert ours["decode_ratio"] == ours["decode_tok_s"] / 2
    assert ours["draft_ratio"] == np.median(ours["decode_runs_tok_s"][::12]) / 5
    assert ours["tokens_per_pass"] > plain["tokens_per_pass"] == 1
    gains = np.divide(ours["decode_runs_tok_s"], plain["decode_runs_tok_s"])
    assert len(gains) == 24 and ours["gain_runs"] == gains.tolist()
    assert ours["gain_quartiles"][::2] == pytest.approx([gains.min(), np.median(gains), gains.max()])
    spread = report_tables(json.loads(json.dumps(report)))[1]
    assert spread.rows[0][-1] == benchmark_questions()[gains.argmax()][0]


def test_an_adaptive_draft_is_set_beside_one_of_fixed_size(tiny, monkeypatch):
    settings = {"offload": 1, "context": 32, "stream_clusters": 1, "draft": "ngram", "draft_threshold": 0.2}
    bench = suites.Bench(tiny, budget_plan(tiny, **settings), 1)
    # The planner may find that no draft pays, so a rule of thumb stands in for it.
    monkeypatch.setattr(bench, "planned", lambda pack, **changes: bench.variant(2**30, **changes))
    plans = suites.draft_plans(bench)
    assert plans["exact, with draft"].draft_threshold == 0.2
    assert plans["exact, with a fixed 11 draft tokens"].draft_threshold == 0 == plans["exact"].draft_tokens


def test_the_questions_are_varied_and_are_not_those_of_calibration():
    kinds, texts = zip(*benchmark_questions(), strict=True)
    assert len(set(texts)) >= 20 and len(set(kinds)) >= 10 and all(texts)
    assert not set(texts) & set(sample_prompts())


@pytest.fixture
def stand_in(tmp_path):
    program = tmp_path / "llama-bench"
    program.write_text(f"#!{sys.executable} -S\n" + (ROOT / "tests/stand_in_llama_bench.py").read_text())
    program.chmod(0o755)
    return program


def test_a_further_baseline_is_taken_at_its_best_and_named_without_a_path(tiny, stand_in, pretended_cap, monkeypatch):
    model = stand_in.with_name("model.gguf")
    with model.open("wb") as file:
        file.truncate(2**30 + 1)  # larger than the cap, and sparse
    llama_cpp = {"llama.cpp": {"decode_tok_s": 1, "prefill_tok_s": 1}.copy}
    monkeypatch.setattr(suites, "describe_baseline", lambda: {"version": "0"})
    monkeypatch.setattr(suites, "baseline_model", lambda pack: model)
    monkeypatch.setattr(suites, "baseline_contenders", lambda *_: dict(llama_cpp))
    bench = suites.Bench(tiny, budget_plan(tiny, offload=1, context=32, stream_clusters=1), 1)
    bench.program = LlamaBench(str(stand_in), "a draft fork")
    report = suites.against_baseline(bench)
    capped, in_memory = report["races"].values()
    assert list(capped) == ["llama.cpp", "a draft fork, -rtr 0 -fa 0", "a draft fork, -rtr 0 -fa 1", "exact"]
    ours = in_memory["exact"]
    assert ours["decode_ratio"] == ours["decode_tok_s"]
    assert ours["program_decode_ratio"] == ours["decode_tok_s"] / 30
    assert ours["program_prefill_ratio"] == ours["prefill_tok_s"] / 600
    assert report["program"]["fastest"]["in memory"] == {"decode": "-rtr 1 -fa 0", "prefill": "-rtr 1 -fa 1"}
    assert report["program"]["version"] == "abc1234" and report["commit"] == source_commit()
    assert "× a draft fork" in repr(report_tables(report)) and str(model.parent) not in json.dumps(report)


def test_a_further_baseline_that_fails_says_why_without_a_path(stand_in):
    program = LlamaBench(str(stand_in), "fork@2")
    contenders = program.contenders(stand_in.parent / "my models/absent.gguf", Workload([1], 4, 1, 8))
    results, failures = measure_in_turn(contenders, 1)
    assert not results and set(failures.values()) == {"failed to load model 'absent.gguf'"} and program.version == "2"


@pytest.mark.parametrize(
    "path, message", [("/absent", "Cannot run"), (ROOT / "README.md", "Cannot run"), (sys.executable, "is not that of")]
)
def test_another_program_than_llama_bench_is_refused(path, message):
    with pytest.raises(pl.LabError, match=message):
        LlamaBench(str(path))


def test_a_score_is_computed_again_only_if_the_file_the_plan_or_the_text_changes(tiny, tmp_path, monkeypatch):
    computed = []

    def llama_cpp(task, path, out, **_):
        computed.append(Path(path).name)
        np.save(out, scorer.references * Path(path).stat().st_size)

    def counted(name):
        real = getattr(contender_scores, name)
        monkeypatch.setattr(contender_scores, name, lambda *arguments: computed.append(name) or real(*arguments))

    monkeypatch.setattr(contender_scores, "call_llama_cpp", llama_cpp)
    monkeypatch.setattr(contender_scores, "version", lambda package: "0")
    counted("unquantized_logits")
    counted("LoadedModel")
    file = tmp_path / "rival.gguf"
    file.write_text("1")
    for offload in 0, 0.5:
        scorer = contender_scores.Scorer(tiny, sample_text(), tokens=32)
        assert scorer.of_file(file, 1)["kl"] == 0 < scorer.of_plan(tiny, budget_plan(tiny, offload=offload))["kl"]
    assert computed == ["rival.gguf", "unquantized_logits", "LoadedModel"]
    file.write_text("22")
    assert scorer.of_file(file, 1)["kl"] > 0
    scorer.of_plan(tiny, budget_plan(tiny, kernels="scalar"))
    assert computed[3:] == ["rival.gguf", "LoadedModel"]
    assert contender_scores.Scorer(tiny, sample_text()[1:], tokens=32).folder != scorer.folder


def test_the_calibrated_format_is_set_beside_q4_0_in_one_run(tiny, tmp_path, pretended_cap, monkeypatch, capsys):
    monkeypatch.setattr(suites.Bench, "baselines", lambda *_: {})
    calibrated = pl.prepare("tiny", bits=4, tokens=1024)
    (tmp_path / "text").write_text(sample_text()[:300])
    flags = ["--bits", "4", "--offload", "50%", "--context", "32", "--runs", "1", "--text", str(tmp_path / "text")]
    assert main(["bench", str(calibrated.path), *flags, "--json"]) == 0
    races = json.loads(capsys.readouterr().out)["races"]
    assert len(races) == 2
    for results in races.values():
        ours, plain = results["exact"], results[suites.PLAIN_FORMAT]
        assert ours["q4_0_ratio"] == ours["decode_tok_s"] / plain["decode_tok_s"]
        assert ours["weight_bytes"] < plain["weight_bytes"] < tiny.nbytes
        assert 0 < ours["kl"] != plain["kl"]
    assert main(["bench", str(tiny.path), "--bits", "4"]) == 2  # a pack keeps its format


def test_the_chart_takes_each_baseline_at_its_best():
    speeds = {"llama.cpp": 2, "llama.cpp, flash attention": 1, "llama.cpp, IQ4_XS": 3, "ik, -fa 0": 4, "ik, -fa 1": 5}
    speeds |= {"exact": 6, suites.PLAIN_FORMAT: 7, "exact, with n-grams": 8}
    results = {name: {"decode_tok_s": speed, "kl": 0.1} for name, speed in speeds.items()}
    points = scored_points({"model": "a/b, q4r", "program": {"name": "ik"}}, results)
    expected = {"llama.cpp, Q4_0": 2, "llama.cpp, IQ4_XS": 3, "ik, Q4_0": 5, "ours, q4r": 6, "ours, q4_0": 7}
    assert {label: speed for label, (_, speed) in points.items()} == expected


@pytest.mark.parametrize("file", sorted((ROOT / "data/benchmarks").glob("*.json")), ids=lambda file: file.stem)
def test_a_recorded_report_displays_and_is_of_committed_code(file):
    report = recorded(file.stem)
    assert report["date"] in repr(report_tables(report))
    assert re.fullmatch("[0-9a-f]{12}", report["commit"])


def test_long_contexts_are_set_against_the_bytes_of_their_kv_cache(tiny):
    report = limits.contexts(suites.Bench(tiny, budget_plan(tiny, context=32), 1), 16, 100)
    assert report["growth"]["kv_bytes"] == 84 * 4 * tiny.config.layers * tiny.config.kv_heads * tiny.config.head_dim
    with pytest.raises(pl.LabError, match="rising"):
        limits.contexts(suites.Bench(tiny, budget_plan(tiny, context=32), 1), 100, 16)


def test_every_plan_of_a_benchmark_keeps_the_kv_caches_format(tiny):
    bench = suites.Bench(tiny, budget_plan(tiny, offload=0.5, context=32, kv_cache="int8"), 1)
    plans = [bench.everything, bench.planned(tiny), *planner_checks.alternatives(bench).values()]
    assert {plan.kv_cache for plan in plans} == {"int8"} and "8 bits" in repr(report_tables(bench.report))


def test_without_a_cap_the_baseline_is_left_out_and_the_report_says_so(tiny, monkeypatch):
    monkeypatch.setattr(cap, "memory_cgroup", lambda: None)
    report = suites.against_baseline(
        suites.Bench(tiny, budget_plan(tiny, offload=1, context=32, stream_clusters=1), 1), "capped"
    )
    ((title, results),) = report["races"].items()
    assert title.endswith("budget") and list(results) == ["exact"] and "No hard cap" in repr(report_tables(report))


def test_the_ablation_switches_real_mechanisms(sparse_tiny):
    plan = budget_plan(sparse_tiny, offload=0.7, mode="sparse", context=32, stream_clusters=2)
    (results,) = suites.ablation(suites.Bench(sparse_tiny, plan, 1))["races"].values()
    reads = [results[step]["flash_reads_per_token"] for step in ("baseline", "+bundles")]
    assert reads[0] > 3 * reads[1] and results["+bundles"]["cache_hit_rate"] == 0 < results["+cache"]["cache_hit_rate"]


@pytest.fixture
def routing_bench():
    pack = pl.prepare("tiny-moe")
    return suites.Bench(pack, budget_plan(pack, offload=0.5, context=64, threads=2, routing_bonus=1.0), 1)


def test_the_ablation_of_a_mixture_switches_real_mechanisms(routing_bench):
    (results,) = suites.ablation(routing_bench)["races"].values()
    assert list(results) == ["no cache", "+cache", "+look-ahead", "+routing", suites.SLICED]
    hits = {name: figures["cache_hit_rate"] for name, figures in results.items()}
    assert hits["no cache"] == 0 < hits["+cache"] and hits["+look-ahead"] < hits["+routing"]


def test_only_cache_aware_routing_strays_from_the_lossless_run(routing_bench, monkeypatch):
    monkeypatch.setattr(routing_bench, "baselines", lambda work: {})
    suites.against_baseline(routing_bench, "capped")
    (results,) = contender_scores.with_quality(routing_bench, sample_text(), tokens=256)["races"].values()
    assert [name for name, figures in results.items() if "lossless_kl" in figures] == [suites.CACHE_AWARE]
    assert results[suites.CACHE_AWARE]["lossless_kl"] > 1e-4
    assert results["exact"]["kl"] == results[suites.SLICED]["kl"] != results[suites.CACHE_AWARE]["kl"]


def test_forecasts_come_from_a_profile_for_each_round(sparse_tiny, monkeypatch):
    profiles = iter(map(pl.Hardware.load, ["laptop", "two-core-vm"]))
    monkeypatch.setattr(planner_checks, "profile_hardware", lambda *_, **__: next(profiles))
    report = planner_checks.forecasts(suites.Bench(sparse_tiny, budget_plan(sparse_tiny, context=32), 2))
    (results,) = report["races"].values()
    last = results["sparse, 80% on flash"]
    assert len(results) == 6 and len(set(last["predicted_runs_tok_s"])) == 2
    assert np.isclose(last["decode_tok_s_error"], np.mean(last["predicted_runs_tok_s"]) / last["decode_tok_s"] - 1)


def test_a_sweeps_alternatives_differ_and_keep_the_budget(sparse_tiny):
    plan = budget_plan(sparse_tiny, offload=0.4, mode="sparse", threads=2)
    others = planner_checks.alternatives(suites.Bench(sparse_tiny, plan, 1)).values()
    assert len({plan, *others}) > 7 and {other.memory_bytes for other in others} == {plan.memory_bytes}
    (results,) = planner_checks.sweep(suites.Bench(sparse_tiny, plan, 1))["races"].values()
    ratios = np.divide(results["threads 1"]["decode_runs_tok_s"], results["chosen"]["decode_runs_tok_s"])
    assert len(ratios) == 5 and results["threads 1"]["chosen_ratio"] == np.median(ratios)


def test_gguf_holds_the_packs_weights(tiny, tmp_path):
    write_gguf(tmp_path / "tiny.gguf", "tiny", PackWeights(tiny), tiny.tokenizer)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "tiny.gguf").tensors}
    found = gguf.quants.dequantize(tensors["blk.2.ffn_up.weight"].data, gguf.GGMLQuantizationType.Q4_0)
    assert np.array_equal(found, PackWeights(tiny).tensor("layers.2.up")) and len(tensors) == 2 + 4 * 9


def test_synthetic_weights_have_the_papers_statistics_and_say_what_they_are(tmp_path):
    pack = synthesize("bamboo-7b", tmp_path / "pack", layers=2)
    expected = {"firing": 0.10, "recall": 0.95, "precision": 0.80, "lru_hit_rate": 0.95, "distinct_tokens": 1, "kl": 0}
    assert pack.predictor["audit"] == pytest.approx(expected, abs=0.02)
    plan = budget_plan(pack, offload=0.5, mode="sparse")
    assert pl.verify(pack, plan).ok
    with pl.launch(pack, plan) as runtime:
        shown = repr(runtime.generate("Hello", max_tokens=4))
    assert "synthetic" in shown and "rank no predictor" in shown and "recall" in shown


def test_best_of_counts_every_answer_and_latencies_are_ranked(tiny):
    (results,) = suites.best_of(suites.Bench(tiny, budget_plan(tiny, context=64), 1), 4)["races"].values()
    assert [figures["tokens"] for figures in results.values()] == [8, 8] and list(results) == ["1 answer", "4 answers"]
    assert all(0 < figures["p50_s"] < figures["p90_s"] < figures["p99_s"] for figures in results.values())
    assert np.isclose(results["4 answers"]["tokens_per_pass"], 4)
