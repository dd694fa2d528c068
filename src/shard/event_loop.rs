//! A shard's loop. Each turn handles commands, timers and new connections, runs the tasks, and enters the ring.

use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use super::accept::Acceptor;
use super::handle::{Command, Load};
use super::memory::MemoryRelease;
use super::quic::QuicPorts;
use crate::conn::HandshakeLimiter;
use crate::runtime::inbox::Inbox;
use crate::runtime::{deadline, executor, ring};
use crate::service::context::ShardContext;

/// This blocks in our own ring whenever no task can run, so glommio never parks.
pub async fn run(
    shard: Rc<ShardContext>,
    load: Arc<Load>,
    inbox: Inbox,
    commands: Receiver<Command>,
) -> io::Result<Infallible> {
    let limiter = Rc::new(HandshakeLimiter::new(shard.metrics.handshakes_in_progress.clone()));
    let mut acceptor = Acceptor::new(shard.clone(), limiter.clone(), load.clone());
    let mut quic = QuicPorts::new(shard.clone());
    let mut memory = MemoryRelease::default();
    let mut receipts = Vec::new();
    let mut busy = Duration::ZERO;
    loop {
        let began = deadline::read_clock();
        shard.files.evict_expired();
        limiter.begin_turn(busy);
        if inbox.deliver() {
            // A stream of datagrams from siblings must not keep the shard in this loop.
            for command in commands.try_iter().collect::<Vec<_>>() {
                match command {
                    Command::Datagram(datagram) => {
                        load.datagrams.fetch_sub(1, Relaxed);
                        quic.deliver(datagram, &acceptor);
                    }
                    Command::LeaveQuic(listeners) => quic.leave_to_successor(&listeners),
                    Command::Listen(specs, quic_specs, receipt) => {
                        quic.replace(quic_specs);
                        if quic.is_closing_any() {
                            deadline::wake_all();
                        }
                        shard.set_frontends(specs.iter().map(|spec| spec.frontend.clone()));
                        acceptor.replace(specs);
                        receipts.push(receipt);
                    }
                    Command::Siblings(siblings) => acceptor.set_siblings(siblings),
                    Command::Adopt(connection) => acceptor.spawn(connection),
                    Command::Resume(connection) => acceptor.resume(connection),
                    Command::Move(offers, max_paused) => shard.moves.open(offers, max_paused),
                    Command::OfferAgain => {
                        shard.moves.begin_round();
                        deadline::wake_all();
                    }
                    Command::StopMoving => {
                        shard.moves.close();
                        deadline::wake_all();
                    }
                    Command::Drain => {
                        shard.is_draining.set(true);
                        deadline::wake_all();
                    }
                    Command::Abort => deadline::stop_all(),
                    Command::Inspect(inspect) => inspect(&acceptor.open),
                }
            }
        }
        deadline::fire_due();
        let resume_accepting = acceptor.accept_pending();
        if !receipts.is_empty() && !acceptor.is_closing_any() {
            receipts.clear();
        }
        let has_datagrams = quic.receive_pending(&acceptor);
        shard.moves.wake_waiting();
        let has_runnable_tasks = executor::run_woken_tasks().await;

        let now = deadline::read_clock();
        busy = now - began;
        let wake_times = [
            deadline::next(),
            shard.files.evict_expired(),
            shard.idle_backends.evict_expired(now),
            resume_accepting,
            memory.tick(&acceptor.open, now),
            quic.is_closing_any().then(|| now + Duration::from_secs(1)),
            (has_runnable_tasks || has_datagrams || limiter.has_waiters() || shard.moves.can_wake()).then_some(now),
        ];
        ring::turn(wake_times.into_iter().flatten().min())?;
    }
}
