//! An address has one text, and nothing that a client writes counts once a proxy has named it.

#![no_main]

use std::net::IpAddr;
use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use stickylb_native::routing::clients::{
    Networks, format_ip, forwarded_client, forwarded_nodes, masked, parse_ip,
};

/// The list `[{"address": 10.0.0.0, "length": 8}]`, in MessagePack.
const NETWORKS: &[u8] = b"\x91\x82\xa7address\xc4\x04\x0a\0\0\0\xa6length\x08";
static TRUSTED: LazyLock<Networks> = LazyLock::new(|| rmp_serde::from_slice(NETWORKS).unwrap());

fuzz_target!(|data: &[u8]| {
    let client_in = |list: &[u8]| forwarded_client(list, IpAddr::from([10, 0, 0, 9]), &TRUSTED);
    for client in [client_in(data), client_in(&forwarded_nodes(data))] {
        assert_eq!(parse_ip(&format_ip(client)), Some(client));
        let prefix = data.len() as u8;
        let network = masked(client, prefix, prefix);
        assert!(network <= client && masked(network, prefix, prefix) == network);
    }

    let named = IpAddr::from([203, 0, 113, 7]);
    assert_eq!(client_in(&[data, b", 203.0.113.7, 10.0.0.1"].concat()), named);
    let forwarded = [data, b", for=\"203.0.113.7:1\";host=\"a,b\", for=10.0.0.1"].concat();
    assert_eq!(client_in(&forwarded_nodes(&forwarded)), named);
});
