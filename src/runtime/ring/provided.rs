//! The buffers that the kernel picks from when data arrives, so that a waiting receive holds none.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::Submitter;
use io_uring::types::BufRingEntry;
use rustix::mm::{MapFlags, ProtFlags};

pub const GROUP: u16 = 0;
/// Enough for a ClientHello or a small message; the rest of a larger one is read directly. Not a power of two,
/// which would put the start of every buffer in the same cache set.
pub const SIZE: usize = 4096 - 64;
const COUNT: u16 = 256;
const TABLE: usize = COUNT as usize * size_of::<BufRingEntry>();

/// The mapping is never removed: the kernel may write to it until the ring is gone, which it does not report.
pub struct Provided {
    /// The table that the kernel reads, then the buffers.
    memory: *mut u8,
    tail: u16,
}

/// The right to read one buffer that the kernel has filled.
pub struct Loan {
    id: u16,
    length: usize,
}

impl Provided {
    pub fn register(submitter: &Submitter<'_>) -> io::Result<Self> {
        let (length, access) = (TABLE + usize::from(COUNT) * SIZE, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new anonymous mapping overlaps nothing.
        let memory = unsafe { rustix::mm::mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::PRIVATE) }?;
        // SAFETY: the table is page-aligned, has COUNT zeroed entries, and is never unmapped.
        unsafe { submitter.register_buf_ring_with_flags(memory as u64, COUNT, GROUP, 0) }?;
        let mut provided = Self { memory: memory.cast(), tail: 0 };
        (0..COUNT).for_each(|id| provided.give_back(Loan { id, length: 0 }));
        Ok(provided)
    }

    /// # Safety
    /// `id` and `length` must come from one completion of this group, and be claimed only once.
    pub unsafe fn claim(&self, id: u16, length: usize) -> Loan {
        assert!(id < COUNT && length <= SIZE);
        Loan { id, length }
    }

    pub fn bytes<'a>(&self, loan: &'a Loan) -> &'a [u8] {
        // SAFETY: the range lies in the mapping, and the kernel leaves this buffer alone until the loan is given
        // back, which cannot happen while it is borrowed.
        unsafe { std::slice::from_raw_parts(self.buffer(loan.id), loan.length) }
    }

    pub fn give_back(&mut self, loan: Loan) {
        let table = self.memory.cast::<BufRingEntry>();
        // SAFETY: the index lies in the table, and with one buffer out this entry is not among those that the kernel
        // may read. It reads only during our own calls into it, never beside this thread.
        let entry = unsafe { &mut *table.add(usize::from(self.tail % COUNT)) };
        entry.set_addr(self.buffer(loan.id) as u64);
        entry.set_len(SIZE as u32);
        entry.set_bid(loan.id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: the tail is an aligned field of the table's first entry, which lives for ever.
        unsafe { AtomicU16::from_ptr(BufRingEntry::tail(table).cast_mut()) }.store(self.tail, Ordering::Release);
    }

    fn buffer(&self, id: u16) -> *mut u8 {
        self.memory.wrapping_add(TABLE + usize::from(id) * SIZE)
    }
}
