//! What is known about one connection, and its one entry in the logs and metrics.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use log::Level;
use serde_json::Value;

use super::admission::ConnectionPermit;
use super::context::ShardContext;
use super::frontend::Settings;
use super::offload::Offload;
use crate::runtime::deadline;
use crate::runtime::deadline::{Deadline, Interrupt};
use crate::runtime::socket::Socket;
use crate::telemetry::access;
use crate::telemetry::outcome::{Fault, Outcome, Reason, Stage};
use crate::telemetry::shard::{Direction, Negotiated, TransferMethod};
use crate::transport::stream::Failure;
use crate::upstream::endpoint::Lease;

pub struct Connection {
    pub shard: Rc<ShardContext>,
    pub settings: Arc<Settings>,
    pub deadline: Deadline,
    /// From the PROXY header, if one came.
    pub client: SocketAddr,
    pub started: Instant,
    pub stage: Stage,
    pub permit: Option<ConnectionPermit>,
    pub name: Option<Box<str>>,
    pub negotiated: Option<Negotiated>,
    pub backend: Option<Lease>,
    pub offload: Offload,
    /// By [`Direction`].
    pub bytes: [u64; 2],
}

impl Connection {
    pub fn new(shard: Rc<ShardContext>, settings: Arc<Settings>, client: SocketAddr) -> Self {
        shard.metrics.accepted.increment(1);
        shard.count_open(1);
        Self {
            deadline: Deadline::after(settings.timeouts.handshake),
            shard,
            settings,
            client,
            started: deadline::now(),
            stage: Stage::Accept,
            permit: None,
            name: None,
            negotiated: None,
            backend: None,
            offload: Offload::Never,
            bytes: [0; 2],
        }
    }

    pub fn admit(&mut self) -> Result<(), Reason> {
        self.permit = Some(self.shard.process.admission.permit(&self.settings.limits).ok_or(Reason::ConnectionLimit)?);
        Ok(())
    }

    /// Counts the bytes, and puts the idle deadline off.
    pub fn moved(&mut self, direction: Direction, path: TransferMethod, bytes: usize) {
        self.count(direction, path, bytes);
        self.deadline.set(self.settings.timeouts.idle);
    }

    pub fn count(&mut self, direction: Direction, path: TransferMethod, bytes: usize) {
        self.bytes[direction as usize] += bytes as u64;
        self.shard.metrics.moved(direction, path, bytes);
    }

    /// Ready once the deadline has passed and the kernel too has long sent nothing on these sockets.
    pub fn poll_idle(&self, context: &Context<'_>, sockets: &[&Socket]) -> Poll<Reason> {
        if ready!(self.deadline.poll(context)) == Interrupt::Stopped {
            return Poll::Ready(Reason::Shutdown);
        }
        let quiet = sockets.iter().filter_map(|socket| socket.since_data_sent()).min();
        match quiet.and_then(|quiet| self.settings.timeouts.idle.checked_sub(quiet)).filter(|left| !left.is_zero()) {
            Some(left) => {
                self.deadline.set(left);
                Poll::Pending
            }
            None => Poll::Ready(Reason::Idle),
        }
    }

    pub fn finish(self, outcome: Outcome) {
        let Outcome { reason, detail } = outcome;
        self.shard.metrics.ended(self.stage, reason);
        let level = match reason.fault() {
            _ if reason.is_routine() => Level::Debug,
            Fault::None | Fault::Client => Level::Info,
            Fault::Backend | Fault::Ringbolt => Level::Warn,
        };
        if level <= log::max_level()
            && let Some(more) =
                if log::max_level() >= Level::Debug { Some(String::new()) } else { self.shard.throttle(reason) }
        {
            let name = self.name.as_ref().map(|name| format!(" for {name}")).unwrap_or_default();
            let detail = detail.map(|detail| format!(": {detail}")).unwrap_or_default();
            let (client, listener, stage) = (self.client, self.settings.listener, self.stage.name());
            log::log!(level, "{client} on {listener}{name}, {stage}: {}{detail}{more}", reason.words());
        }
        if self.settings.access_log.is_some() {
            let backend = self.backend.as_ref().map(|lease| lease.endpoint().label.as_str());
            let [bytes_in, bytes_out] = self.bytes.map(Value::from);
            let fields = [
                ("backend", backend.into()),
                ("bytes_in", bytes_in),
                ("bytes_out", bytes_out),
                ("stage", self.stage.name().into()),
            ];
            self.log_access("connection", self.started, reason, fields);
        }
        self.shard.count_open(-1);
    }

    pub fn log_access(
        &self,
        kind: &str,
        since: Instant,
        reason: Reason,
        own: impl IntoIterator<Item = (&'static str, Value)>,
    ) {
        let Some(format) = self.settings.access_log else { return };
        let cipher = self.negotiated.map(|negotiated| negotiated.cipher);
        let mut fields = vec![
            ("type", kind.into()),
            ("client", self.client.to_string().into()),
            ("listener", self.settings.listener.to_string().into()),
            ("name", self.name.as_deref().into()),
            ("version", cipher.map(|cipher| cipher.version.name()).into()),
            ("cipher", cipher.map(|cipher| cipher.openssl_name).into()),
            ("resumed", self.negotiated.map(|negotiated| negotiated.resumed).into()),
            ("offloaded", (self.offload == Offload::Done).into()),
        ];
        fields.extend(own);
        fields.push(("duration_ms", (since.elapsed().as_micros() as f64 / 1000.0).into()));
        fields.push(("outcome", reason.name().into()));
        access::write(format, &fields);
    }
}

pub fn client_failed(failure: Failure) -> Outcome {
    match failure {
        Failure::Socket(_) | Failure::Truncated => Outcome::because(Reason::ClientReset, failure),
        Failure::Tls(error) => error.outcome(),
        Failure::Kernel(_) | Failure::CannotRekey => Outcome::because(Reason::KernelTls, failure),
    }
}

/// In glommio a task's panic would end the whole shard. Taking a function keeps the future from being stored twice.
pub async fn contain_panic<F>(work: impl FnOnce() -> F) -> Result<(), Outcome>
where
    F: Future<Output = Result<(), Outcome>>,
{
    let mut work = pin!(work());
    poll_fn(|context| {
        catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(context))).unwrap_or(Poll::Ready(Err(Reason::Panic.into())))
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read};
    use std::net::{TcpListener, TcpStream};
    use std::task::Waker;

    use super::*;
    use crate::runtime::ring;

    #[test]
    fn a_panic_becomes_an_outcome_and_resets_the_peer() {
        ring::install().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = Socket::new(listener.accept().unwrap().0.into());
        let task = pin!(contain_panic(|| async move {
            let socket = socket;
            socket.with_descriptor(|_| panic!("on purpose, with the ring borrowed"))
        }));
        let outcome = task.poll(&mut Context::from_waker(Waker::noop()));
        assert!(matches!(outcome, Poll::Ready(Err(Outcome { reason: Reason::Panic, .. }))));
        ring::with(|ring| ring.turn(Some(deadline::now()))).unwrap();
        assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}
