"""How a replica shares its free slots among the routers that wait."""

import pytest

from serve_ext._replica.waitlist import FairShare


@pytest.mark.parametrize("lost", [1, 3, 8])
def test_slots_that_were_never_claimed_lapse_though_their_router_gets_more(lost):
    shares, granted = FairShare(), []
    shares.join("router", lost, 0)
    assert shares.grant(8, 0) == {"router": lost}
    for now in 0.1, 0.2, 0.3, 0.4:
        shares.join("router", 100, now)
        granted.append(count := shares.grant(8, now).get("router", 0))
        assert all(shares.admits("router", 8 - used, now) for used in range(count))
    assert granted == [8 - lost, 8 - lost, 8, 8]


def test_a_slot_is_kept_for_its_router_until_it_is_used_or_given_back():
    shares = FairShare()
    for free in 1, 3:
        shares.join("router", 100, 0)
        shares.grant(free, 0)
    assert not shares.admits("another", 3, 0.1)
    assert shares.admits("router", 3, 0.1) and not shares.admits("another", 2, 0.1)
    shares.give_back("router", 2)
    assert shares.admits("another", 1, 0.1) and shares.next_lapse(0.1) is None
