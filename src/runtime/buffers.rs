//! Memory that connections borrow and never own, so that an idle one holds none.

use std::cell::RefCell;

/// One full TLS record. Up to this, bytes are moved without asking the socket how much room it has.
pub const SMALL_BATCH: usize = 16 << 10;
/// Large enough to make system calls rare, and small enough to stay in a core's own cache. Smaller batches
/// cost more CPU, and do little for the latency of small requests beside a download.
pub const MAX_BATCH: usize = 256 << 10;

/// A batch, with room for a record that began earlier and for the head of an HTTP reply.
const SCRATCH: usize = MAX_BATCH + (128 << 10);
const MAX_SPARES: usize = 256;

thread_local! {
    static PLAINTEXT: RefCell<Box<[u8]>> = RefCell::new(vec![0; SCRATCH].into());
    static WIRE: RefCell<Box<[u8]>> = RefCell::new(vec![0; SCRATCH + SMALL_BATCH].into());
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Lends the buffer that has room for whatever one read of up to [`MAX_BATCH`] gives.
pub fn with_plaintext<T>(work: impl FnOnce(&mut [u8]) -> T) -> T {
    PLAINTEXT.with_borrow_mut(|scratch| work(scratch))
}

/// Lends the buffer that has room for all of the plaintext buffer as records.
pub fn with_wire<T>(work: impl FnOnce(&mut [u8]) -> T) -> T {
    WIRE.with_borrow_mut(|scratch| work(scratch))
}

/// Appends to a vector that is allocated only while it holds something.
pub fn append(vector: &mut Vec<u8>, bytes: &[u8]) {
    if vector.capacity() == 0 && !bytes.is_empty() {
        *vector = spare();
    }
    vector.extend_from_slice(bytes);
}

pub fn spare() -> Vec<u8> {
    SPARES.with_borrow_mut(Vec::pop).unwrap_or_else(|| Vec::with_capacity(2048))
}

pub fn drop_spares() {
    SPARES.take();
}

/// Leaves `vector` empty and unallocated.
pub fn release(vector: &mut Vec<u8>) {
    let mut vector = std::mem::take(vector);
    vector.clear();
    SPARES.with_borrow_mut(|spares| {
        if (1..=2 * SMALL_BATCH).contains(&vector.capacity()) && spares.len() < MAX_SPARES {
            spares.push(vector);
        }
    });
}

/// Removes the first `count` bytes, and releases the vector if that was all.
pub fn consume(vector: &mut Vec<u8>, count: usize) {
    if count == vector.len() {
        release(vector);
    } else {
        vector.drain(..count);
    }
}
