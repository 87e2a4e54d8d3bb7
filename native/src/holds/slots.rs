//! The layout of holds in shared memory, and how they are read without a lock.
//!
//! A reader that meets a slot while it is being written, or after it has gone to another key, finds
//! a wrong checksum and looks again. docs/internals/workers.md has the layout.

use crate::ipc::memory::Changing;

const SLOTS: usize = 32;
const VALUE_BYTES: usize = 29;
const HEADER_WORDS: usize = 2;
const BUCKET_WORDS: usize = SLOTS + SLOTS * VALUE_BYTES / 8;
const PRIME: u128 = (1 << 61) - 1;
const SMALL_LEVELS: [u64; 2] = [32, 1024];
/// The CRC-32 of any bytes that end with their own CRC-32, low byte first.
const INTACT: u32 = 0x2144_df1c;
/// The most attempts to read one slot, in case the writer has stopped in the middle of it.
const MOST_READS: usize = 10_000;
const RETURNED: u8 = 1;
const ENDED: u8 = 3;

pub struct Hold {
    pub token: u64,
    pub expiry: f64,
    /// Its client has come back, and has not been given another key.
    pub has_returned: bool,
}

/// A key's bucket is `first + (key * salt % PRIME >> shift) % size`.
struct Choice {
    first: u64,
    size: u64,
    shift: u32,
}

pub struct HoldReader {
    memory: Changing,
    salt: u64,
    choices: Vec<Choice>,
}

impl HoldReader {
    pub fn new(memory: Changing) -> Self {
        let [salt, second] = [0, 1].map(|at| u64::from_be_bytes(memory.word(at)));
        let (capacity, mut choices, mut first) = (second >> 32, Vec::new(), 0);
        for size in SMALL_LEVELS.into_iter().filter(|size| 4 * size * SLOTS as u64 <= capacity) {
            choices.push(Choice { first, size, shift: 0 });
            first += size;
        }
        let size = (capacity * 5).div_ceil(4 * SLOTS as u64) + 4;
        choices.extend([0, 30].map(|shift| Choice { first, size, shift }));
        Self { memory, salt, choices }
    }

    /// The key's hold, unless it has expired or its session has ended.
    pub fn get(&self, key: u64, now: f64) -> Option<Hold> {
        let mixed = (u128::from(key) * u128::from(self.salt) % PRIME) as u64;
        let in_use = self.choices.iter().take(self.memory.word(1)[4].into());
        let mut buckets = in_use.map(|each| each.first + (mixed >> each.shift) % each.size);
        let value = buckets.find_map(|bucket| self.find(bucket as usize, key.to_be_bytes()))?;
        let (token, rest) = value.split_first_chunk()?;
        let (expiry, state) = (f64::from_be_bytes(*rest.first_chunk()?), value[24]);
        let hold =
            Hold { token: u64::from_be_bytes(*token), expiry, has_returned: state == RETURNED };
        (expiry > now && state != ENDED).then_some(hold)
    }

    fn find(&self, bucket: usize, key: [u8; 8]) -> Option<[u8; VALUE_BYTES]> {
        let start = HEADER_WORDS + bucket * BUCKET_WORDS;
        for _ in 0..MOST_READS {
            let slot = (0..SLOTS).find(|slot| self.memory.word(start + slot) == key)?;
            let offset = (start + SLOTS) * 8 + slot * VALUE_BYTES;
            let words: [_; 5] = std::array::from_fn(|at| self.memory.word(offset / 8 + at));
            let value = *words.as_flattened()[offset % 8..].first_chunk()?;
            let mut checksum = crc32fast::Hasher::new();
            checksum.update(&key);
            checksum.update(&value);
            if checksum.finalize() == INTACT {
                return Some(value);
            }
        }
        None
    }
}
