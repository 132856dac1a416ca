"""The figures of the README's Speed section, from data/benchmarks. Run this file to write them there."""

import re

from building import ROOT

from powerinfer2_lab.reporting.reports import recorded

README = ROOT / "README.md"
START = "<!-- From data/benchmarks, by `python tests/readme_speed.py`. -->\n"
END = "<!-- End of the generated figures. -->\n"
CAPPED, IN_MEMORY = "hard cap", "in memory"


def measured(name, where):
    """The title and the rows of the first table of a report whose title has `where`."""
    return next((title, rows) for title, rows in recorded(name)["races"].items() if where in title)


def ratio(value):
    return f"{value:.2f}" if value < 2 else f"{value:.1f}"


def line(label, name, where, row="exact", shows_memory=True):
    title, rows = measured(name, where)
    figures = rows[row]
    memory = re.sub(r"\.0+ ", " ", title.partition(",")[0]) if where == CAPPED else "All that it needs"
    against = ratio(figures["decode_ratio"]) if "decode_ratio" in figures else ""
    if "draft_ratio" in figures:
        against += f", or {ratio(figures['draft_ratio'])} if it has the draft too"
    return [label, memory if shows_memory else "", f"{figures['decode_tok_s']:.1f}", against]


def table():
    routing_kl = measured("granite-ablation", CAPPED)[1]["+routing"]["lossless_kl"]
    wikitext_kl = measured("granite", CAPPED)[1]["cache-aware routing"]["lossless_kl"]
    granite = "Granite 3.1 1B-A400M, a mixture of experts, on a phone's **emulated** flash: no cache"
    steps = {
        "+cache": "+ a cache of whole experts",
        "+look-ahead": "+ look-ahead",
        "+routing": f"+ cache-aware routing, an approximation (KL {routing_kl:.3f}; {wikitext_kl:.3f} on WikiText)",
    }
    lines = [line(granite, "granite-ablation", CAPPED, "no cache")]
    lines += [line(label, "granite-ablation", CAPPED, step, shows_memory=False) for step, label in steps.items()]
    lines += [
        line("Granite on the real disk, lossless", "granite", CAPPED),
        line("Granite", "granite-in-memory", IN_MEMORY),
        line("SmolLM3-3B", "smollm3-3b", CAPPED),
        line("SmolLM2-1.7B, `--bits 4`, with a 135M draft", "smollm2-1.7b", CAPPED, "exact, with draft"),
        line("SmolLM2-1.7B, `--bits 4`", "smollm2-1.7b", CAPPED),
        line("SmolLM2-1.7B in `q4_0`, the default", "smollm2-1.7b", CAPPED, "exact, in q4_0"),
        line("SmolLM2-1.7B, `--bits 4`", "smollm2-1.7b-in-memory", IN_MEMORY),
        line("**Synthetic** weights in Bamboo-7B's shape and sparsity, sparse mode", "synthetic-7b", CAPPED, "sparse"),
        line("**Synthetic** weights in Mixtral-47B's shape, sparse mode", "synthetic-47b-curve", CAPPED, "sparse"),
    ]
    header = "| Model | Memory | Decode, tokens a second | × llama.cpp |\n|---|---|---|---|\n"
    return header + "\n".join(f"| {' | '.join(cells)} |".replace("  ", " ") for cells in lines)


def remarks():
    _, rows = measured("smollm2-1.7b", CAPPED)
    ours, plain = rows["exact"], rows["exact, in q4_0"]
    drafted, small = rows["exact, with draft"], rows["llama.cpp, Q2_K"]
    yield (
        f"`--bits 4` takes SmolLM2-1.7B from {plain['weight_bytes'] / 1e6:,.0f} MB to "
        f"{ours['weight_bytes'] / 1e6:,.0f}, and its KL from the unquantized model from {plain['kl']:.3f} "
        f"to {ours['kl']:.3f}."
    )
    least, _, median, _, most = drafted["gain_quartiles"]
    yield (
        f"Over {len(drafted['gain_runs'])} model-written prompts the draft gains from {least:.2f} to {most:.2f} times, "
        f"with a median of {median:.2f}."
    )
    yield (
        f"In llama.cpp, a 2-bit file of SmolLM2-1.7B that fits the cap decodes {small['decode_tok_s']:.1f} tokens "
        f"a second, at {small['kl'] / ours['kl']:.1f} times our KL."
    )
    for model, name in ("SmolLM2-1.7B with `--bits 4`", "smollm2-1.7b-in-memory"), ("Granite", "granite-in-memory"):
        ours = measured(name, IN_MEMORY)[1]["exact"]
        yield (
            f"In memory, {model} decodes {ours['program_decode_ratio']:.2f} times as fast as in "
            f"{recorded(name)['program']['name']}, and prefills {ours['program_prefill_ratio']:.2f} times as fast."
        )


def figures():
    """All that lies between the two marks."""
    threads = recorded("smollm2-1.7b")["workload"]["threads"]
    conditions = f"Measured on {threads} x86 cores, in 4 bits, beside a native build of llama.cpp in the same run."
    bullets = "\n".join(f"- {remark}" for remark in remarks())
    return f"\n{conditions}\n\n{table()}\n\n{bullets}\n\n"


def split(readme):
    """What comes before the generated figures, those figures, and what follows."""
    before, _, rest = readme.partition(START)
    generated, _, after = rest.partition(END)
    return before, generated, after


if __name__ == "__main__":
    before, _, after = split(README.read_text("utf-8"))
    README.write_text(before + START + figures() + END + after, "utf-8")
