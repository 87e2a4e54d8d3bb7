//! Memory that control has made, and that other processes map too.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::{Mmap, MmapOptions, MmapRaw};

/// Maps memory that never changes, such as a ring.
pub fn map_constant(descriptor: &OwnedFd) -> io::Result<Mmap> {
    // SAFETY: control writes a ring before it sends it, and never changes or shortens it.
    unsafe { Mmap::map(descriptor) }
}

/// A table that control goes on writing, and that we only read.
pub struct Changing(MmapRaw);

impl Changing {
    pub fn map(descriptor: &OwnedFd) -> io::Result<Self> {
        MmapOptions::new().map_raw_read_only(descriptor).map(Self)
    }

    /// The eight bytes that begin at `8 * index`, or zeros past the end.
    pub fn word(&self, index: usize) -> [u8; 8] {
        // SAFETY: the map is aligned to a page and lives as long as `self`. A relaxed load of this
        // size is allowed on memory that is read-only, and nothing else is done with the words.
        let words: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) };
        words.get(index).map_or(0, |word| word.load(Relaxed)).to_ne_bytes()
    }
}

/// Maps `count` words of the counters, from word `first`, for as long as the process lives.
pub fn map_words(
    descriptor: &OwnedFd,
    first: usize,
    count: usize,
) -> io::Result<&'static [AtomicU64]> {
    if (rustix::fs::fstat(descriptor)?.st_size as usize) < (first + count) * 8 {
        return Err(io::Error::other("the counters have no such region"));
    }
    let map = MmapOptions::new().offset(first as u64 * 8).len(count * 8).map_raw(descriptor)?;
    let start = Box::leak(Box::new(map)).as_ptr();
    // SAFETY: the map is aligned, writable and never unmapped, and control never shortens it.
    Ok(unsafe { std::slice::from_raw_parts(start.cast(), count) })
}
