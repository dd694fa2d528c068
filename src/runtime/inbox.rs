//! How other threads reach a shard, which may be blocked in its ring.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};

use rustix::event::EventfdFlags;
use slab::Slab;

use super::ring::EventWatch;

type Message = Box<dyn FnOnce() + Send>;

thread_local! {
    static OWN: RefCell<Option<Arc<Notifier>>> = const { RefCell::new(None) };
    /// These are the shard's halves of [`reply_to`], which need not be `Send`.
    static CALLBACKS: RefCell<Slab<Box<dyn FnOnce()>>> = const { RefCell::new(Slab::new()) };
}

/// The other threads' end.
pub struct Notifier {
    event: Arc<OwnedFd>,
    messages: Mutex<Vec<Message>>,
}

impl Notifier {
    pub fn new() -> io::Result<Arc<Self>> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { event: Arc::new(event), messages: Mutex::default() }))
    }

    /// Ends the shard's wait.
    pub fn notify(&self) {
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    /// Runs `message` on the shard, in its next turn.
    pub fn post(&self, message: impl FnOnce() + Send + 'static) {
        self.messages.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(message));
        self.notify();
    }
}

/// The shard's end.
pub struct Inbox {
    notifier: Arc<Notifier>,
    watch: EventWatch,
}

impl Inbox {
    pub fn install(notifier: Arc<Notifier>) -> Self {
        OWN.set(Some(notifier.clone()));
        Self { watch: EventWatch::new(notifier.event.clone()), notifier }
    }

    /// Runs the messages that have come, and returns whether the shard was notified. Call it before each turn.
    pub fn deliver(&self) -> bool {
        let was_notified = self.watch.take_signal();
        if was_notified {
            let messages = std::mem::take(&mut *self.notifier.messages.lock().unwrap_or_else(PoisonError::into_inner));
            for message in messages {
                message();
            }
        }
        was_notified
    }
}

pub fn own_notifier() -> Arc<Notifier> {
    OWN.with_borrow(|own| own.clone().expect("only shards have an inbox"))
}

pub fn is_own(notifier: &Arc<Notifier>) -> bool {
    OWN.try_with(|own| own.borrow().as_ref().is_some_and(|own| Arc::ptr_eq(own, notifier))).unwrap_or(false)
}

/// Returns a function for another thread to call once. `callback` then runs on this shard.
pub fn reply_to<T: Send + 'static>(callback: impl FnOnce(T) + 'static) -> impl FnOnce(T) + Send {
    let (sender, receiver) = std::sync::mpsc::sync_channel(1);
    let receive = move || callback(receiver.recv().expect("the value is sent before this is posted"));
    let key = CALLBACKS.with_borrow_mut(|callbacks| callbacks.insert(Box::new(receive)));
    let notifier = own_notifier();
    move |value| {
        let _ = sender.send(value);
        notifier.post(move || CALLBACKS.with_borrow_mut(|callbacks| callbacks.remove(key))());
    }
}

/// Returns a function for another thread to call once, and a future for the value that it is called with.
pub fn one_reply<T: Send + 'static>() -> (impl FnOnce(T) + Send, impl Future<Output = T>) {
    let shared = Rc::new(RefCell::new((None, None::<Waker>)));
    let target = shared.clone();
    let reply = reply_to(move |result| {
        let (value, waker) = &mut *target.borrow_mut();
        *value = Some(result);
        if let Some(waker) = waker.take() {
            waker.wake();
        }
    });
    let value = poll_fn(move |context| {
        let (value, waker) = &mut *shared.borrow_mut();
        *waker = Some(context.waker().clone());
        value.take().map_or(Poll::Pending, Poll::Ready)
    });
    (reply, value)
}
