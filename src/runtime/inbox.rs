//! How other threads reach a shard, which may be blocked in its ring.

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};

use rustix::event::EventfdFlags;
use slab::Slab;

use super::ring;
use super::ring::Op;

type JobResult = Box<dyn Any + Send>;
type Recipient = Box<dyn FnOnce(JobResult)>;

thread_local! {
    static OWN: RefCell<Option<Arc<Notifier>>> = const { RefCell::new(None) };
    static RECIPIENTS: RefCell<Slab<Recipient>> = const { RefCell::new(Slab::new()) };
}

pub struct Notifier {
    event: Arc<OwnedFd>,
    parcels: Mutex<Vec<(usize, JobResult)>>,
}

impl Notifier {
    pub fn new() -> io::Result<Arc<Self>> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { event: Arc::new(event), parcels: Mutex::default() }))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }
}

/// The shard's end.
pub struct Inbox {
    notifier: Arc<Notifier>,
    key: usize,
}

impl Inbox {
    pub fn install(notifier: Arc<Notifier>) -> Self {
        OWN.set(Some(notifier.clone()));
        Self { key: ring::with(|ring| ring.adopt(notifier.event.clone())), notifier }
    }

    /// Delivers what has come, and says whether the bell has rung. Must be called before each turn of the ring.
    pub fn open(&self) -> bool {
        let has_rung = ring::with(|ring| {
            ring.start(self.key, Op::Watch);
            std::mem::take(&mut ring.slots[self.key].readable)
        });
        if has_rung {
            let _ = rustix::io::read(&self.notifier.event, &mut [0; 8]);
            let parcels = std::mem::take(&mut *self.notifier.parcels.lock().unwrap_or_else(PoisonError::into_inner));
            for (key, parcel) in parcels {
                RECIPIENTS.with_borrow_mut(|recipients| recipients.remove(key))(parcel);
            }
        }
        has_rung
    }
}

/// Returns a function for another thread to call once. `recipient` then runs on this shard.
pub(super) fn return_address<T: Send + 'static>(recipient: impl FnOnce(T) + 'static) -> impl FnOnce(T) + Send {
    let unwrap: Recipient = Box::new(|parcel| recipient(*parcel.downcast().expect("the sender below boxes a T")));
    let key = RECIPIENTS.with_borrow_mut(|recipients| recipients.insert(unwrap));
    let notifier = OWN.with_borrow(|own| own.clone().expect("only shards have an inbox"));
    move |value| {
        notifier.parcels.lock().unwrap_or_else(PoisonError::into_inner).push((key, Box::new(value)));
        notifier.ring();
    }
}
