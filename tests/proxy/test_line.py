from collections import Counter
from random import Random

import pytest

from stickylb.proxy.line import Line


@pytest.mark.parametrize("seed", range(20))
def test_no_client_has_two_turns_while_another_waits_and_the_greediest_is_known(seed):
    rng, line, waiting = Random(seed), Line(), []
    passed_by = {}  # for each waiting client, those that have been served since its last turn
    for step in range(1, 600):
        if not waiting or rng.random() < 0.55:
            request = bytes([rng.choice([0, 0, 0, 1, 2, 3, 4])]), step
            line.add(request[0], request, step)
            waiting.append(request)
            passed_by.setdefault(request[0], set())
        else:
            request = rng.choice(waiting)
            if rng.random() < 0.8:
                request = line.take_turn(step)
                assert request == next(each for each in waiting if each[0] == request[0])
                passed_by[request[0]] = set()
                for client in passed_by.keys() - {request[0]}:
                    assert request[0] not in passed_by[client]
                    passed_by[client].add(request[0])
            line.remove(request[0], request)
            waiting.remove(request)
        counts = Counter(client for client, _ in waiting)
        passed_by = {client: passed_by[client] for client in counts}
        assert (len(line), sorted(line), bool(line.turn)) == (
            len(waiting),
            sorted(waiting),
            bool(waiting),
        )
        if waiting:
            client, _ = latest = line.last_of_the_greediest()
            assert counts[client] == max(counts.values())
            assert latest == [each for each in waiting if each[0] == client][-1]
