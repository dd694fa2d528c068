//! A request's body that is held whole: a small one in memory, and a larger one in an unlinked file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use crate::admission::{ClientCharge, DescriptorPermit, DiskCharge, MemoryCharge};
use crate::http::Fields;
use crate::runtime::buffers::SMALL_BATCH;
use crate::runtime::workers::Workers;
use crate::service::http::client::BodyPart;
use crate::telemetry::outcome::{Outcome, Reason};

/// A body of up to this size stays in memory. A larger one goes to the disk and back in pieces of this size.
const PIECE: usize = 64 << 10;
/// Uploads have a job class of their own among the disk workers.
const JOB_CLASS: u64 = u64::MAX - 1;

pub struct Spool<'a> {
    disk: &'a Arc<Workers>,
    memory: MemoryCharge<'a>,
    /// This is the part that has yet to be written, or that has been read back.
    piece: Vec<u8>,
    /// How much of `piece` has been passed on.
    taken: usize,
    file: Option<SpoolFile<'a>>,
    reading: Option<LocalBoxFuture<'a, Result<Vec<u8>, Outcome>>>,
}

pub struct SpoolFile<'a> {
    /// This is `None` only while it is dropped.
    file: Option<Arc<File>>,
    disk: &'a Arc<Workers>,
    length: u64,
    read: u64,
    space: DiskCharge<'a>,
    _descriptor: (DescriptorPermit, ClientCharge),
}

async fn on_worker<T: Send + 'static>(
    disk: &Arc<Workers>,
    job: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Outcome> {
    let result = disk.run(JOB_CLASS, job).await.unwrap_or_else(|_| Err(io::Error::other("the disk is not keeping up")));
    result.map_err(|error| {
        let folder = std::env::temp_dir();
        let cause = format_args!("{}: {error}; make room there, or set TMPDIR", folder.display());
        Outcome::because(Reason::UploadSpace, cause)
    })
}

impl<'a> Spool<'a> {
    pub fn new(disk: &'a Arc<Workers>, memory: MemoryCharge<'a>) -> Self {
        Self { disk, memory, piece: Vec::new(), taken: 0, file: None, reading: None }
    }

    pub fn length(&self) -> u64 {
        self.file.as_ref().map_or(0, |file| file.length) + self.piece.len() as u64
    }

    /// Returns whether the content can stay in memory. If not, call [`Self::write`].
    pub fn push(&mut self, content: &[u8]) -> bool {
        self.piece.extend_from_slice(content);
        self.piece.len() <= PIECE && self.memory.set(self.piece.capacity())
    }

    pub fn has_file(&self) -> bool {
        self.file.is_some()
    }

    pub async fn open_file(
        &mut self,
        space: DiskCharge<'a>,
        descriptor: (DescriptorPermit, ClientCharge),
    ) -> Result<(), Outcome> {
        let file = Some(on_worker(self.disk, tempfile::tempfile).await?.into());
        self.file = Some(SpoolFile { file, disk: self.disk, length: 0, read: 0, space, _descriptor: descriptor });
        Ok(())
    }

    /// Moves what is in memory to the file, if there is one. `limit` is the space for all uploads.
    pub async fn write(&mut self, limit: u64) -> Result<(), Outcome> {
        let Some(spool) = &mut self.file else { return Ok(()) };
        let piece = std::mem::take(&mut self.piece);
        if !spool.space.add(piece.len() as u64, limit) {
            return Err(Outcome::because(Reason::UploadSpace, "this client has its share of limits.buffered_uploads"));
        }
        let (file, offset) = (spool.file(), spool.length);
        spool.length += piece.len() as u64;
        on_worker(self.disk, move || file.write_all_at(&piece, offset)).await
    }

    /// Gives the body back, once all of it is either in memory or in the file.
    pub fn poll_read(&mut self, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<BodyPart, Outcome>> {
        if let Some(spool) = self.file.as_mut().filter(|file| self.taken == self.piece.len() && file.read < file.length)
        {
            let reading = self.reading.get_or_insert_with(|| {
                let size = if self.memory.set(PIECE) { PIECE } else { SMALL_BATCH };
                let mut piece = vec![0; (spool.length - spool.read).min(size as u64) as usize];
                let (file, offset) = (spool.file(), spool.read);
                on_worker(self.disk, move || file.read_exact_at(&mut piece, offset).map(|()| piece)).boxed_local()
            });
            let piece = ready!(reading.poll_unpin(context));
            self.reading = None;
            (self.piece, self.taken) = (piece?, 0);
            spool.read += self.piece.len() as u64;
        }
        let count = buffer.len().min(self.piece.len() - self.taken);
        buffer[..count].copy_from_slice(&self.piece[self.taken..][..count]);
        self.taken += count;
        if self.taken == self.piece.len() && self.file.as_ref().is_none_or(|file| file.read == file.length) {
            return Poll::Ready(Ok(BodyPart::Last(count, Fields::default())));
        }
        Poll::Ready(Ok(BodyPart::More(count)))
    }
}

impl SpoolFile<'_> {
    fn file(&self) -> Arc<File> {
        self.file.clone().expect("the file is there until it is dropped")
    }
}

/// Closing an unlinked file frees its blocks, which can take long.
impl Drop for SpoolFile<'_> {
    fn drop(&mut self) {
        let file = self.file.take();
        self.disk.put_first(JOB_CLASS, move || drop(file));
    }
}
