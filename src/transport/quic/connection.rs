//! One client's QUIC connection. All of quinn's work for it is done within its own task, which contains a panic.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use quinn_proto::{ConnectionError, ConnectionHandle, EndpointEvent, Incoming};

use super::endpoint::{Endpoint, Mailbox};
use crate::runtime::buffers::MAX_BATCH;
use crate::runtime::deadline::{self, Deadline};
use crate::runtime::ring;

/// The kernel takes at most this much in one send, however it is segmented.
const MAX_SEND: usize = 65_000;

thread_local! {
    static DATAGRAMS: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct QuicConnection {
    pub quinn: Box<quinn_proto::Connection>,
    endpoint: Rc<Endpoint>,
    handle: ConnectionHandle,
    mailbox: Rc<Mailbox>,
    timer: Deadline,
    is_forgotten: bool,
    /// When the last datagram came.
    pub last_heard: Instant,
}

impl QuicConnection {
    /// This does the costly step of the handshake, if the client's hello is whole.
    pub fn accept(endpoint: Rc<Endpoint>, incoming: Incoming, task: Waker) -> Result<Self, ConnectionError> {
        let mut reply = Vec::new();
        let accepted = endpoint.quinn.borrow_mut().accept(incoming, deadline::now(), &mut reply, None);
        let (handle, quinn) = accepted.map_err(|error| {
            error.response.inspect(|transmit| endpoint.send(transmit, &reply));
            error.cause
        })?;
        let mailbox = Rc::new(Mailbox { events: RefCell::default(), task });
        endpoint.connections.borrow_mut().insert(handle, mailbox.clone());
        let timer = Deadline::after(Duration::MAX);
        Ok(Self {
            quinn: Box::new(quinn),
            endpoint,
            handle,
            mailbox,
            timer,
            is_forgotten: false,
            last_heard: deadline::now(),
        })
    }

    pub fn task(&self) -> &Waker {
        &self.mailbox.task
    }

    pub fn is_retired(&self) -> bool {
        self.endpoint.is_retired.get()
    }

    /// Takes what has come, and what is due. Call it at the start of each turn.
    pub fn receive(&mut self) {
        for event in self.mailbox.events.take() {
            self.last_heard = deadline::now();
            self.quinn.handle_event(event);
        }
        if self.quinn.poll_timeout().is_some_and(|due| due <= deadline::now()) {
            self.quinn.handle_timeout(deadline::now());
        }
        while let Some(event) = self.quinn.poll_endpoint_events() {
            self.is_forgotten |= event.is_drained();
            if let Some(answer) = self.endpoint.quinn.borrow_mut().handle_event(self.handle, event) {
                self.quinn.handle_event(answer);
            }
        }
        if self.is_forgotten {
            self.forget_mailbox();
        }
    }

    /// Sends one batch, and has the task woken for what is due next. Call it at the end of each turn.
    pub fn send(&mut self, context: &Context<'_>) {
        let segments = self.endpoint.udp.max_gso_segments().min(MAX_SEND / usize::from(self.quinn.current_mtu()));
        let mut sent = 0;
        DATAGRAMS.with_borrow_mut(|buffer| {
            buffer.clear();
            while sent < MAX_BATCH
                && let Some(transmit) = self.quinn.poll_transmit(deadline::now(), segments, buffer)
            {
                self.endpoint.send(&transmit, buffer);
                sent += transmit.size;
                buffer.clear();
            }
        });
        if sent >= MAX_BATCH {
            ring::defer(context.waker().clone());
        }
        if let Some(due) = self.quinn.poll_timeout() {
            self.timer.set(due.saturating_duration_since(deadline::now()));
            let _ = self.timer.poll(context);
        }
    }

    /// The endpoint may have given the handle to another connection by now.
    fn forget_mailbox(&self) {
        let mut connections = self.endpoint.connections.borrow_mut();
        if connections.get(&self.handle).is_some_and(|mailbox| Rc::ptr_eq(mailbox, &self.mailbox)) {
            connections.remove(&self.handle);
        }
    }
}

/// Datagrams that still come get a stateless reset.
impl Drop for QuicConnection {
    fn drop(&mut self) {
        self.forget_mailbox();
        if !self.is_forgotten {
            self.endpoint.quinn.borrow_mut().handle_event(self.handle, EndpointEvent::drained());
        }
    }
}
