//! A PROXY header has one length wherever the reads end, and its ends survive being sent on.

#![no_main]

use std::net::SocketAddr;

use libfuzzer_sys::fuzz_target;
use stickylb_native::proxy_protocol::{self, Ends};

fuzz_target!(|data: &[u8]| {
    let length = proxy_protocol::length(data);
    for size in 0..data.len().min(120) {
        let early = proxy_protocol::length(&data[..size]);
        assert!(early == Ok(None) || early == length);
    }
    let Some(header) = length.ok().flatten().and_then(|length| data.get(..length)) else { return };
    let Ok(Some(ends)) = proxy_protocol::parse(header) else { return };

    let ours = proxy_protocol::header_for(ends);
    assert_eq!(proxy_protocol::length(&ours), Ok(Some(ours.len())));
    assert_eq!(unmapped(proxy_protocol::parse(&ours).unwrap().unwrap()), unmapped(ends));
});

fn unmapped(ends: Ends) -> [SocketAddr; 2] {
    [ends.source, ends.destination].map(|end| (end.ip().to_canonical(), end.port()).into())
}
