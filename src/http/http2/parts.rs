//! Presents several slices as one run of bytes.

use std::collections::VecDeque;

use bytes::Buf;

pub struct Parts<'a> {
    /// None of these is empty.
    parts: VecDeque<&'a [u8]>,
    remaining: usize,
}

impl<'a> Parts<'a> {
    pub fn new(parts: impl Iterator<Item = &'a [u8]>) -> Self {
        let parts: VecDeque<_> = parts.filter(|part| !part.is_empty()).collect();
        Self { remaining: parts.iter().map(|part| part.len()).sum(), parts }
    }
}

impl Buf for Parts<'_> {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn chunk(&self) -> &[u8] {
        self.parts.front().copied().unwrap_or_default()
    }

    fn advance(&mut self, mut count: usize) {
        self.remaining -= count;
        while count > 0 {
            let step = count.min(self.parts[0].len());
            self.parts[0].advance(step);
            count -= step;
            if self.parts[0].is_empty() {
                self.parts.pop_front();
            }
        }
    }
}
