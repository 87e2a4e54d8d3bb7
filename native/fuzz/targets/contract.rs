//! A message from control is whole or is refused, and a field from a later release changes nothing.

#![no_main]

use libfuzzer_sys::fuzz_target;
use stickylb_native::ipc::messages::{ToWorker, decode};
use stickylb_native::ipc::snapshot::Setup;

/// The field `"later": [1, {"a": nil}]`, in MessagePack.
const LATER: &[u8] = b"\xa5later\x92\x01\x81\xa1a\xc0";

fuzz_target!(|data: &[u8]| {
    let Ok(message) = decode(data) else { return };
    // A map of under 15 fields has their number in its first byte, with room for one more.
    if let [first @ 0x80..0x8f, fields @ ..] = data {
        let extended = decode(&[&[first + 1], LATER, fields].concat());
        assert_eq!(summary(&extended.expect("an unknown field is refused")), summary(&message));
    }
    if let ToWorker::Snapshot(snapshot) = message {
        snapshot.setup.iter().for_each(check_numbers);
    }
});

/// A worker indexes by these numbers, and looks no further.
fn check_numbers(setup: &Setup) {
    let (routes, policies) = (setup.routes.len(), setup.policies.len());
    assert!(routes > 0 && policies > 0);
    assert!(setup.index.values().flat_map(|paths| paths.values()).all(|route| *route < routes));
    assert!(setup.listeners.iter().all(|each| each.tcp.is_none_or(|route| route < routes)));
    assert!(setup.routes.iter().all(|route| route.policy < policies));
    assert!(setup.rate_guards.iter().all(|guard| guard.policy < policies));
    assert!(setup.policies.iter().all(|x| x.page.is_none_or(|page| page < setup.pages.len())));
}

fn summary(message: &ToWorker) -> String {
    match message {
        ToWorker::Snapshot(it) => {
            format!("snapshot {} {} {}", it.serial, it.setup.is_some(), it.pools.len())
        }
        ToWorker::RelayOpened { ticket, shortage } => format!("relay_opened {ticket} {shortage}"),
        ToWorker::ServeRelay { pool, backend } => format!("serve_relay {pool:?} {backend:?}"),
        ToWorker::Waited { ticket, by_all } => format!("waited {ticket} {by_all}"),
        ToWorker::Stop { at_once } => format!("stop {at_once}"),
        other => format!("{:?}", std::mem::discriminant(other)),
    }
}
