//! The hash ring, read in place from control's memory. It knows nothing of health.

use std::collections::HashMap;
use std::io;

use memmap2::Mmap;

/// Where `text` falls on the ring.
pub fn position(text: &[u8]) -> u32 {
    mur3::murmurhash3_x86_32(text, 0)
}

pub struct Ring {
    memory: Mmap,
    size: usize,
    /// Each backend's number among the owners of points, by name.
    pub numbers: HashMap<String, u16>,
}

impl Ring {
    pub fn new(memory: Mmap) -> io::Result<Self> {
        let size = memory.first_chunk().copied().map_or(0, u32::from_ne_bytes) as usize;
        let numbers = serde_json::from_slice(memory.get(4 + 6 * size..).unwrap_or_default())?;
        Ok(Self { memory, size, numbers })
    }

    /// The owner of every point, starting from the first at or after the position, and going once
    /// round the ring.
    pub fn walk(&self, position: u32) -> impl Iterator<Item = u16> + Clone {
        let (positions, owners) = self.memory[4..4 + 6 * self.size].split_at(4 * self.size);
        let start = bytemuck::cast_slice::<u8, u32>(positions).partition_point(|at| *at < position);
        let (before, after) = bytemuck::cast_slice::<u8, u16>(owners).split_at(start);
        after.iter().chain(before).copied()
    }
}
