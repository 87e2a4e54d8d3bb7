"""A plan, as text for people and as JSON for scripts."""

from collections.abc import Iterator

from stickylb.cli import tables, text
from stickylb.cli.tables import styled
from stickylb.routing.plan import Plan, SessionEffects

_MOST_FLOWS = 20  # in the table; the JSON has them all


def _names(result: Plan) -> list[str]:
    return sorted({*result.moves.before, *result.moves.after})


def _flows(result: Plan) -> list[tuple[tuple[str, str], float]]:
    return sorted(result.moves.flows.items(), key=lambda flow: (-flow[1], flow[0]))


def as_json(pool: str, result: Plan, others: list[str]) -> dict[str, object]:
    before, after, sessions = result.moves.before, result.moves.after, result.sessions
    return {
        "pool": pool,
        "moved_share": result.moved,
        "least_share": result.least,
        "exact": result.exact,
        "backends": [
            {"name": name, "before": before.get(name, 0.0), "after": after.get(name, 0.0)}
            for name in _names(result)
        ],
        "flows": [{"from": a, "to": b, "share": share} for (a, b), share in _flows(result)],
        "sessions": sessions
        and sessions._asdict()
        | {
            "moved": sessions.held and round(sessions.held * sessions.moved_share),
            "kept": sessions.held and round(sessions.held * sessions.kept_share),
        },
        "warnings": result.warnings,
        "other_pools_changed": others,
    }


def show(pool: str, result: Plan, others: list[str]) -> None:
    moved, least = text.percent(result.moved), text.percent(result.least)
    headline = f"{moved} of clients move" if result.moved else "no client moves"
    if not result.exact:
        headline = f"about {headline} (an expectation, as their keys change)"
    tables.paragraph(styled(f"Pool {pool}: {headline}", "bold"))
    if result.moved:
        tables.paragraph(f"The least that any scheme could move is {least}.")
    if result.sessions and (result.moved or result.sessions.moved_share):
        for sentence in _about(result.sessions):
            tables.paragraph(sentence)

    text.say()
    shares = result.moves.before, result.moves.after
    rows = [
        (name, *(text.percent(side[name]) if name in side else "-" for side in shares))
        for name in _names(result)
    ]
    tables.table(("BACKEND", "BEFORE", "AFTER"), rows, ("BEFORE", "AFTER"))
    if flows := _flows(result):
        text.say()
        rows = [(*pair, text.percent(share)) for pair, share in flows[:_MOST_FLOWS]]
        tables.table(("FROM", "TO", "CLIENTS"), rows, ("CLIENTS",))
        if rest := flows[_MOST_FLOWS:]:
            share = text.percent(sum(share for _, share in rest))
            tables.paragraph(f"and {share} in {text.count(len(rest), 'smaller flow')}; see --json")
    if others:
        text.say()
        tables.paragraph(f"Other pools change too: {', '.join(others)}. Plan each with --pool.")


def _about(sessions: SessionEffects) -> Iterator[str]:
    def amount(share: float) -> str:
        return f"{round(sessions.held * share):,}" if sessions.held else text.percent(share)

    among = (
        f"Of {text.count(sessions.held, 'held session')}" if sessions.held else "Of live sessions"
    )
    if sessions.held == 0:
        yield "No session is held now."
    elif sessions.pinned_by is None:
        moving = amount(sessions.moved_share)
        yield f"{among}, about {moving} move: no hold or cookie outlasts this change."
    else:
        moving = amount(sessions.moved_share) if sessions.moved_share else "none"
        kept = f"; {sessions.pinned_by}s keep about {amount(sessions.kept_share)} from moving"
        yield f"{among}, {moving} move{kept if sessions.kept_share else ''}."
    for name in sessions.lingering:
        yield f"{name} leaves the file, and keeps its sessions until they are idle."
