//! A shard's HTTP/2 connections to backends, and those that are being made.

use std::cell::{OnceCell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};

use ahash::AHashMap;

use super::link::{Link, RequestBody};
use super::task;
use crate::http::http2::Core;
use crate::runtime::executor;
use crate::telemetry::outcome::Outcome;
use crate::upstream::endpoint::Endpoint;
use crate::upstream::idle::{BackendConnection, ConnectionKind, Scope};

/// What must be equal for two requests to share a connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LinkKey {
    scope: Scope,
    endpoint: usize,
    kind: ConnectionKind,
}

impl LinkKey {
    pub fn new(scope: Scope, endpoint: &Arc<Endpoint>, kind: ConnectionKind) -> Self {
        Self { scope, endpoint: Arc::as_ptr(endpoint).addr(), kind }
    }
}

#[derive(Default)]
pub struct Links {
    open: RefCell<AHashMap<LinkKey, Vec<Rc<Link>>>>,
    attempts: RefCell<AHashMap<LinkKey, Rc<Attempt>>>,
}

pub enum Found<'a> {
    Link(Rc<Link>),
    /// Another request is connecting. Look again once it has finished.
    Wait(Rc<Attempt>),
    /// The caller is to connect, and others wait until it drops this.
    Connect(Connecting<'a>),
}

#[derive(Default)]
pub struct Attempt {
    /// This is set when the attempt ends, and holds the failure if that was the backend's.
    result: OnceCell<Option<Outcome>>,
    waiters: RefCell<Vec<Waker>>,
}

pub struct Connecting<'a> {
    links: &'a Links,
    key: LinkKey,
    failure: Option<Outcome>,
}

impl Links {
    pub fn find(&self, key: LinkKey, body: RequestBody) -> Found<'_> {
        if let Some(link) = self.open.borrow().get(&key).and_then(|links| links.iter().find(|link| link.has_room(body)))
        {
            return Found::Link(link.clone());
        }
        let mut attempts = self.attempts.borrow_mut();
        if let Some(attempt) = attempts.get(&key) {
            return Found::Wait(attempt.clone());
        }
        attempts.insert(key, Rc::default());
        Found::Connect(Connecting { links: self, key, failure: None })
    }

    /// Starts the task of a connection that has been greeted. Without a `key`, it carries only one request.
    pub fn start(self: &Rc<Self>, key: Option<LinkKey>, backend: Box<BackendConnection>, core: Box<Core>) -> Rc<Link> {
        let link = Link::new(*core, key.is_none());
        if let Some(key) = key {
            self.open.borrow_mut().entry(key).or_default().push(link.clone());
        }
        let listed = Listed { links: self.clone(), key, link: link.clone() };
        executor::spawn(async move || task::run(&{ listed }.link, backend).await);
        link
    }
}

/// Takes a connection off the list when its task ends, however that happens.
struct Listed {
    links: Rc<Links>,
    key: Option<LinkKey>,
    link: Rc<Link>,
}

impl Drop for Listed {
    fn drop(&mut self) {
        let mut open = self.links.open.borrow_mut();
        if let Some((key, links)) = self.key.and_then(|key| Some((key, open.get_mut(&key)?))) {
            links.retain(|link| !Rc::ptr_eq(link, &self.link));
            if links.is_empty() {
                open.remove(&key);
            }
        }
    }
}

impl Attempt {
    /// Waits for the attempt's end, and returns its failure if the backend cannot be used.
    pub async fn failure(&self) -> Option<Outcome> {
        let mut is_waiting = false;
        poll_fn(|context| {
            if self.result.get().is_none() && !std::mem::replace(&mut is_waiting, true) {
                self.waiters.borrow_mut().push(context.waker().clone());
            }
            self.result.get().cloned().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl Connecting<'_> {
    /// Spares those who wait a try of their own.
    pub fn fail(mut self, outcome: Outcome) {
        self.failure = Some(outcome);
    }
}

impl Drop for Connecting<'_> {
    fn drop(&mut self) {
        if let Some(attempt) = self.links.attempts.borrow_mut().remove(&self.key) {
            attempt.result.get_or_init(|| self.failure.take());
            attempt.waiters.take().into_iter().for_each(Waker::wake);
        }
    }
}
