//! The part of a stream's body that has come and has not been read.

use std::collections::VecDeque;

use crate::http::fields::Fields;

/// Small frames share a piece of this size, so that their number does not matter.
const MIN_PIECE: usize = 1024;

#[derive(Default)]
pub struct ReceiveBuffer {
    pieces: VecDeque<Vec<u8>>,
    /// This much of the first piece has been read.
    position: usize,
    /// This holds the trailers, which may be none, once the body has ended.
    end: Option<Box<Fields>>,
    has_ended: bool,
}

impl ReceiveBuffer {
    pub fn push(&mut self, mut content: &[u8], is_last: bool) {
        if let Some(last) = self.pieces.back_mut() {
            let fitting;
            (fitting, content) = content.split_at(content.len().min(last.capacity() - last.len()));
            last.extend_from_slice(fitting);
        }
        if !content.is_empty() {
            let mut piece = Vec::with_capacity(content.len().max(MIN_PIECE));
            piece.extend_from_slice(content);
            self.pieces.push_back(piece);
        }
        self.has_ended |= is_last;
    }

    pub fn push_trailers(&mut self, trailers: Fields) {
        self.end = Some(Box::new(trailers));
        self.has_ended = true;
    }

    /// Whether all of the body has come, though it may not have been read.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn has_content(&self) -> bool {
        !self.pieces.is_empty()
    }

    /// Fills `buffer` as far as it can, and returns the count. With the last byte come the trailers.
    pub fn read(&mut self, buffer: &mut [u8]) -> (usize, Option<Fields>) {
        let mut count = 0;
        while let Some(piece) = self.pieces.front().filter(|_| count < buffer.len()) {
            let length = (piece.len() - self.position).min(buffer.len() - count);
            buffer[count..count + length].copy_from_slice(&piece[self.position..self.position + length]);
            count += length;
            self.position += length;
            if self.position == piece.len() {
                self.pieces.pop_front();
                self.position = 0;
            }
        }
        let is_done = self.has_ended && self.pieces.is_empty();
        (count, is_done.then(|| self.end.take().map(|trailers| *trailers).unwrap_or_default()))
    }
}
