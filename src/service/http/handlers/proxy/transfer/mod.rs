//! The proxy's state machine: streams a request to a backend and its reply back, both at once, under named timers.
//!
//! It knows only a [`Client`], a [`Backend`] and the shard's clock, so its tests need no socket.

#[cfg(test)]
mod fakes;
#[cfg(test)]
mod tests;

use std::task::{Context, Poll};
use std::time::Duration;

use super::backend::{Backend, broken};
use super::gather::GatheredBody;
use super::reply::Reply;
use super::timers::{Timer, Timers};
use super::upload::Upload;
use crate::config::Timeouts;
use crate::http::forward::RequestRules;
use crate::http::{Request, StatusCode};
use crate::runtime::deadline::Deadline;
use crate::service::http::client::{Client, Gone};
use crate::service::http::error::RequestError;
use crate::telemetry::outcome::{Outcome, Reason};

/// A client that has closed its side may still be reading. It is taken to have left after a pause this long.
const HALF_CLOSE_GRACE: Duration = Duration::from_secs(1);
/// Many servers never send a 100, and some clients wait for one for ever.
const CONTINUE_WAIT: Duration = Duration::from_millis(200);

/// How a transfer has ended without a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transferred {
    Whole,
    /// The reply began before the upload had ended, so the backend may not have read all of that.
    RepliedEarly,
    /// The backend has not been sent all of the upload.
    UploadCut,
    /// The backend has all of the request, and has switched protocols.
    Switched,
    /// The request is whole and the reply has begun, and its connection is to move to a new process.
    Paused,
}

/// What a transfer takes from its request and its route.
pub struct TransferSettings<'a> {
    pub rules: &'a RequestRules,
    pub timeouts: &'a Timeouts,
    pub deadline: &'a Deadline,
}

pub struct Transfer<'a> {
    upload: Upload<'a>,
    reply: Reply,
    timers: Timers<'a>,
    timeouts: &'a Timeouts,
    has_replied_early: bool,
}

impl<'a> Transfer<'a> {
    /// Sends the request's head. `gathered` is what has been read of its body already.
    pub fn start(
        request: &Request,
        gathered: Option<GatheredBody<'a>>,
        settings: TransferSettings<'a>,
        backend: &mut impl Backend,
    ) -> Self {
        let mut timers = Timers::new(settings.deadline);
        if request.expects_continue() {
            timers.start(Timer::Continue, CONTINUE_WAIT);
        }
        let upload = Upload::start(request, gathered, settings.rules, backend);
        Self { upload, reply: Reply::new(request), timers, timeouts: settings.timeouts, has_replied_early: false }
    }

    /// Carries on after [`Transferred::Paused`].
    pub fn resume(request: &Request, status: StatusCode, settings: TransferSettings<'a>) -> Self {
        let (upload, reply) = (Upload::whole(settings.rules), Reply::resume(request, status));
        Self {
            upload,
            reply,
            timers: Timers::new(settings.deadline),
            timeouts: settings.timeouts,
            has_replied_early: false,
        }
    }

    /// Is ready once the reply is whole, and the upload has ended or has been given up.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        client: &mut impl Client,
        backend: &mut impl Backend,
    ) -> Poll<Result<Transferred, RequestError>> {
        match self.step(context, client, backend) {
            Ok(Some(transferred)) => Poll::Ready(Ok(transferred)),
            Ok(None) => Poll::Pending,
            // A client that has its whole reply need not finish its request.
            Err(_) if self.reply.is_done() && !self.has_switched() => Poll::Ready(Ok(Transferred::UploadCut)),
            Err(error) => Poll::Ready(Err(error)),
        }
    }

    fn step(
        &mut self,
        context: &mut Context<'_>,
        client: &mut impl Client,
        backend: &mut impl Backend,
    ) -> Result<Option<Transferred>, RequestError> {
        if let Some(timer) = self.timers.take_due(context)? {
            self.on_timer(timer, client)?;
        }
        let has_uploaded = self.upload.poll(context, client, backend)?;
        let has_replied = self.reply.poll(context, client, backend)?;
        self.has_replied_early |= self.reply.status().is_some() && !self.upload.is_whole();
        if !self.reply.is_done() {
            self.watch_client(context, client)?;
            let can_pause = self.reply.status().is_some() && self.upload.is_whole() && backend.can_move();
            if can_pause && client.must_pause(context) {
                return Ok(Some(client.flush().map(|()| Transferred::Paused)?));
            }
        } else if let Some(transferred) = self.end()? {
            return Ok(Some(transferred));
        }
        if has_uploaded || self.reply.has_continued() || self.reply.status().is_some() {
            self.timers.stop(Timer::Continue);
        }
        self.set_timers(has_uploaded || has_replied);
        Ok(None)
    }

    fn on_timer(&mut self, timer: Timer, client: &mut impl Client) -> Result<(), RequestError> {
        match timer {
            Timer::Continue => self.reply.send_continue(client),
            Timer::HalfClose => Err(Outcome::because(Reason::ClientReset, "it left before its reply").into()),
            Timer::Upload => Err(RequestError::new(Reason::RequestTimeout, StatusCode::REQUEST_TIMEOUT)),
            Timer::Response => Err(RequestError::new(Reason::BackendTimeout, StatusCode::GATEWAY_TIMEOUT)),
            Timer::Idle => {
                let left = self.timeouts.idle.saturating_sub(client.since_progress());
                self.timers.start(Timer::Idle, left);
                if left.is_zero() { Err(Reason::Idle.into()) } else { Ok(()) }
            }
        }
    }

    fn watch_client(&mut self, context: &mut Context<'_>, client: &mut impl Client) -> Result<(), Outcome> {
        match client.poll_gone(context) {
            Poll::Ready(Gone::Failed(outcome)) => return Err(outcome),
            // A client that is taking a reply shows that it has left by a reset.
            Poll::Ready(Gone::Closed) if self.reply.awaits_client() => self.timers.stop(Timer::HalfClose),
            Poll::Ready(Gone::Closed) if !self.timers.is_running(Timer::HalfClose) => {
                self.timers.start(Timer::HalfClose, HALF_CLOSE_GRACE);
            }
            _ => {}
        }
        Ok(())
    }

    /// The reply is whole. This returns `None` while the backend may want the rest of the upload.
    fn end(&self) -> Result<Option<Transferred>, RequestError> {
        let is_accepted = self.has_switched() || self.reply.status().is_some_and(|status| status.is_success());
        Ok(Some(match (self.upload.is_whole(), self.has_switched()) {
            _ if self.upload.is_open() && is_accepted => return Ok(None),
            (true, true) => Transferred::Switched,
            (false, true) => return Err(broken("it switched protocols, and closed before the request was whole")),
            (true, false) if self.has_replied_early => Transferred::RepliedEarly,
            (true, false) => Transferred::Whole,
            (false, false) => Transferred::UploadCut,
        }))
    }

    fn has_switched(&self) -> bool {
        self.reply.status() == Some(StatusCode::SWITCHING_PROTOCOLS)
    }

    /// Runs the one timer that says whom the transfer is waiting for.
    fn set_timers(&mut self, has_moved: bool) {
        let is_streaming = self.reply.status().is_some() && !self.reply.is_done();
        let (running, wait) = match (is_streaming, self.upload.awaits_client()) {
            (true, _) => (Timer::Idle, self.timeouts.idle),
            (false, true) => (Timer::Upload, self.timeouts.response),
            (false, false) => (Timer::Response, self.timeouts.response),
        };
        for timer in [Timer::Upload, Timer::Response, Timer::Idle] {
            if timer != running {
                self.timers.stop(timer);
            // Only bytes that the client takes put `Idle` off, and those are asked for when it fires.
            } else if !self.timers.is_running(timer) || (has_moved && timer != Timer::Idle) {
                self.timers.start(timer, wait);
            }
        }
        if has_moved && self.timers.is_running(Timer::HalfClose) {
            self.timers.start(Timer::HalfClose, HALF_CLOSE_GRACE);
        }
        self.timers.arm();
    }
}
