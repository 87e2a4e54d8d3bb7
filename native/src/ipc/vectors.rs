//! Tests of the worker contract, against the recorded vectors that the Python tests also use.

use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use serde_json::Value;

use super::channel::frame;
use super::counters::{self, Lack, Rows};
use super::memory::{self, Changing};
use super::messages::{ToControl, ToWorker, decode};
use crate::holds::HoldReader;
use crate::routing::ring::{self, Ring};

fn recorded(part: &str) -> Value {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/contract/version_1.json");
    serde_json::from_slice::<Value>(&std::fs::read(path).unwrap()).unwrap()[part].take()
}

fn bytes(hex: &Value) -> Vec<u8> {
    let pairs = hex.as_str().unwrap().as_bytes().chunks(2);
    pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
}

fn recorded_frame(kind: &str) -> Vec<u8> {
    let frames = recorded("frames");
    let mut frames = frames.as_array().unwrap().iter();
    bytes(&frames.find(|each| each["message"]["kind"] == kind).unwrap()["hex"])
}

fn words(layout: &Value) -> Vec<(u64, Vec<u8>)> {
    let words = layout["words"].as_object().unwrap().iter();
    words.map(|(at, word)| (at.parse().unwrap(), bytes(word))).collect()
}

fn shared(size: u64, pieces: &[(u64, Vec<u8>)]) -> OwnedFd {
    let path = std::env::temp_dir().join(format!("stickylb-{:x}", fastrand::u64(..)));
    let file = std::fs::File::create_new(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    file.set_len(size).unwrap();
    pieces.iter().for_each(|(at, piece)| file.write_all_at(piece, *at).unwrap());
    file.into()
}

#[test]
fn each_recorded_message_to_a_worker_is_understood() {
    // The snapshot is left out, because it has gained fields since it was recorded, and a worker
    // never gets one from an earlier release.
    let kinds = "relay_opened serve_relay waited stop retire pause resume";
    for kind in kinds.split(' ') {
        let message = decode(&recorded_frame(kind)[16..]).unwrap();
        assert!(!matches!(message, ToWorker::Unknown), "{kind}");
    }
}

#[test]
fn a_kind_of_message_from_a_later_release_is_passed_over() {
    let data = rmp_serde::to_vec(&serde_json::json!({"kind": "later", "with": [1]})).unwrap();
    assert!(matches!(decode(&data), Ok(ToWorker::Unknown)));
}

#[test]
fn a_hello_is_framed_as_recorded() {
    let recorded = recorded_frame("hello");
    let fields: Value = rmp_serde::from_slice(&recorded[16..]).unwrap();
    let (engine, release) =
        (fields["engine"].as_str().unwrap(), fields["release"].as_str().unwrap());
    assert_eq!(frame(&ToControl::Hello { contract: 1, engine, release }), recorded);
}

#[test]
fn the_recorded_ring_gives_the_recorded_preferences() {
    let recorded = recorded("ring");
    let memory = memory::map_constant(&shared(0, &[(0, bytes(&recorded["hex"]))])).unwrap();
    let ring = Ring::new(memory).unwrap();
    for (key, expected) in recorded["keys"].as_object().unwrap() {
        let position = ring::position(key.as_bytes());
        let mut names = Vec::new();
        for owner in ring.walk(position) {
            let name = ring.numbers.iter().find(|(_, number)| **number == owner).unwrap().0;
            if !names.contains(&name) {
                names.push(name);
            }
        }
        assert_eq!(serde_json::json!([position, names]), *expected);
    }
}

#[test]
fn the_recorded_holds_are_found_until_they_expire() {
    let recorded = recorded("holds");
    let memory = shared(recorded["size"].as_u64().unwrap(), &words(&recorded));
    let table = HoldReader::new(Changing::map(&memory).unwrap());
    for hold in recorded["holds"].as_array().unwrap() {
        let (key, expiry) = (hold["key"].as_u64().unwrap(), hold["expiry"].as_f64().unwrap());
        assert_eq!(table.get(key, 0.0).unwrap().token, hold["token"]);
        assert!(table.get(key, expiry).is_none());
        assert!(table.get(key + 1, 0.0).is_none());
    }
}

#[test]
fn a_row_of_counters_is_laid_out_as_recorded() {
    let recorded = recorded("counters");
    let rows = Rows::map(shared(recorded["size"].as_u64().unwrap(), &[]), 0).unwrap();
    let row = rows.take(11);
    rows.beat(Lack::Nothing, 0.0);
    row.count_request(200, Some(0.004));
    row.count_request(200, Some(100.0));
    row.count_request(counters::TCP, None);
    row.add(counters::ERRORS + counters::ErrorKind::Timeout as usize, 1);
    row.add(counters::MOVES + super::snapshot::MoveCause::Drain as usize, 1);
    row.add(counters::SHORTAGES + crate::shortages::Resource::Ports as usize, 1);
    (counters::IN_FLIGHT..=counters::UNCONFIRMED).for_each(|word| row.set(word, word as u64));
    for (at, word) in words(&recorded) {
        assert_eq!(rows.own.get(at as usize / 8).to_le_bytes()[..], word, "byte {at}");
    }
}
