//! The proxy's states, without sockets, on a clock that only the test moves.

use std::pin::pin;
use std::task::Waker;

use super::fakes::Piece::{Head, Last, More};
use super::fakes::{FakeBackend, FakeClient};
use super::*;
use crate::admission::MemoryBudget;
use crate::http::{BodyLength, Method};
use crate::runtime::{deadline, ring};
use crate::service::http::handlers::proxy::gather::Gathered;

const RESPONSE: Duration = Duration::from_secs(60);
const IDLE: Duration = Duration::from_secs(600);
const MOMENT: Duration = Duration::from_millis(1);

/// How a transfer has ended: whole, or with a reason and the status for the client.
type End = Result<Transferred, (Reason, Option<u16>)>;

struct Rig<'a> {
    transfer: Transfer<'a>,
    client: FakeClient,
    backend: FakeBackend,
    end: Option<End>,
}

fn request(method: Method, length: BodyLength, fields: &[(&str, &str)]) -> Request {
    Request { method, length, fields: fields.iter().copied().collect(), ..Request::default() }
}

fn get() -> Request {
    request(Method::GET, BodyLength::None, &[])
}

fn post(fields: &[(&str, &str)]) -> Request {
    request(Method::POST, BodyLength::Known(4), fields)
}

/// Each run has a thread of its own, and so its own clock and timers.
fn on_fresh_clock(test: impl FnOnce() + Send) {
    let run = || {
        ring::install().unwrap();
        test();
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap());
}

fn with_rig(request: Request, test: impl FnOnce(&mut Rig<'_>) + Send) {
    on_fresh_clock(|| with_gathered(&request, None, test));
}

fn with_gathered(request: &Request, gathered: Option<GatheredBody<'_>>, test: impl FnOnce(&mut Rig<'_>)) {
    let timeouts = Timeouts { response: RESPONSE, idle: IDLE, ..Timeouts::default() };
    let (rules, deadline) = (RequestRules::default(), Deadline::after(IDLE));
    let mut backend = FakeBackend::default();
    let transfer = Transfer::start(
        request,
        gathered,
        TransferSettings { rules: &rules, timeouts: &timeouts, deadline: &deadline },
        &mut backend,
    );
    let mut rig = Rig { transfer, client: FakeClient::default(), backend, end: None };
    rig.run();
    test(&mut rig);
}

impl Rig<'_> {
    /// Polls more often than any test needs, and returns the end once there is one.
    fn run(&mut self) -> Option<End> {
        for _ in 0..100 {
            if self.end.is_none()
                && let Poll::Ready(end) =
                    self.transfer.poll(&mut Context::from_waker(Waker::noop()), &mut self.client, &mut self.backend)
            {
                self.end =
                    Some(end.map_err(|error| (error.outcome.reason, error.status.map(|status| status.as_u16()))));
            }
        }
        self.end
    }

    fn wait(&mut self, time: Duration) -> Option<End> {
        self.run();
        deadline::advance(time);
        self.run()
    }

    /// Asserts that nothing ends before `time` has passed, and returns what ends then.
    #[track_caller]
    fn end_after(&mut self, time: Duration) -> Option<End> {
        assert_eq!(self.wait(time - MOMENT), None);
        self.wait(MOMENT)
    }
}

#[test]
fn a_silent_backend_gets_its_time_and_an_interim_reply_renews_it() {
    with_rig(get(), |rig| {
        assert_eq!(rig.wait(RESPONSE / 2), None);
        rig.backend.reply.push_back(Head(103));
        assert_eq!(rig.end_after(RESPONSE), Some(Err((Reason::BackendTimeout, Some(504)))));
        assert_eq!(rig.client.statuses, [103]);
    });
}

#[test]
fn a_stalled_upload_is_blamed_on_the_side_that_stalls_it() {
    for (is_backend_full, end) in
        [(false, (Reason::RequestTimeout, Some(408))), (true, (Reason::BackendTimeout, Some(504)))]
    {
        with_rig(post(&[]), |rig| {
            assert_eq!(rig.wait(RESPONSE / 2), None);
            rig.client.upload.push_back(More(b"ab"));
            rig.run();
            rig.backend.is_full = is_backend_full;
            assert_eq!(rig.end_after(RESPONSE), Some(Err(end)));
        });
    }
}

#[test]
fn a_reply_that_has_begun_ends_only_when_the_client_takes_nothing() {
    for is_client_full in [false, true] {
        with_rig(get(), |rig| {
            rig.backend.reply.push_back(Head(200));
            for _ in 0..3 {
                rig.backend.reply.push_back(More(b"event"));
                assert_eq!(rig.wait(IDLE - MOMENT), None);
            }
            rig.backend.reply.push_back(More(b"event"));
            rig.run();
            rig.client.is_full = is_client_full;
            rig.backend.reply.extend(is_client_full.then_some(More(b"held")));
            assert_eq!(rig.end_after(IDLE), Some(Err((Reason::Idle, None))));
            assert!(rig.client.content == b"event".repeat(4) && !rig.client.is_finished);
        });
    }
}

#[test]
fn a_half_closed_client_is_served_while_its_reply_moves() {
    with_rig(get(), |rig| {
        rig.client.has_closed = true;
        for piece in [Head(200), More(b"a"), More(b"b")] {
            assert_eq!(rig.wait(HALF_CLOSE_GRACE - MOMENT), None);
            rig.backend.reply.push_back(piece);
        }
        assert_eq!(rig.end_after(HALF_CLOSE_GRACE), Some(Err((Reason::ClientReset, None))));
    });
    with_rig(get(), |rig| {
        (rig.client.has_closed, rig.client.is_full) = (true, true);
        rig.backend.reply.extend([Head(200), Last(b"slowly read")]);
        assert_eq!(rig.wait(HALF_CLOSE_GRACE * 10), None);
        rig.client.is_full = false;
        assert_eq!(rig.run(), Some(Ok(Transferred::Whole)));
    });
}

#[test]
fn a_client_that_waits_gets_exactly_one_100() {
    let expecting = || post(&[("Expect", "100-continue")]);
    with_rig(expecting(), |rig| {
        rig.wait(CONTINUE_WAIT - MOMENT);
        assert!(rig.client.statuses.is_empty());
        rig.wait(MOMENT);
        assert_eq!(rig.client.statuses, [100]);
        rig.client.upload.push_back(Last(b"abcd"));
        rig.backend.reply.extend([Head(100), Head(204)]);
        assert_eq!((rig.run(), &rig.client.statuses[..]), (Some(Ok(Transferred::Whole)), &[100, 204][..]));
    });
    for (upload, reply, statuses) in
        [(None, Some(Head(100)), &[100][..]), (Some(More(b"a")), None, &[]), (None, Some(Head(403)), &[403])]
    {
        with_rig(expecting(), |rig| {
            rig.client.upload.extend(upload);
            rig.backend.reply.extend(reply);
            assert_eq!((rig.wait(CONTINUE_WAIT * 2), &rig.client.statuses[..]), (None, statuses));
        });
    }
}

#[test]
fn an_early_refusal_ends_the_upload_and_an_early_success_does_not() {
    with_rig(post(&[]), |rig| {
        rig.backend.reply.extend([Head(413), Last(b"too large")]);
        assert_eq!(rig.run(), Some(Ok(Transferred::UploadCut)));
        assert!(rig.client.is_finished && rig.client.has_abandoned_body);
    });
    with_rig(post(&[]), |rig| {
        rig.backend.reply.push_back(Head(204));
        assert_eq!(rig.run(), None);
        rig.client.upload.extend([More(b"ab"), Last(b"cd")]);
        assert_eq!(rig.run(), Some(Ok(Transferred::RepliedEarly)));
        assert!(rig.backend.content == b"abcd" && !rig.client.has_abandoned_body);
    });
    with_rig(post(&[]), |rig| {
        rig.backend.reply.push_back(Head(204));
        assert_eq!(rig.end_after(RESPONSE), Some(Ok(Transferred::UploadCut)));
    });
}

#[test]
fn a_backend_that_refuses_and_closes_is_still_heard() {
    with_rig(post(&[]), |rig| {
        rig.backend.has_closed = true;
        rig.client.upload.push_back(More(b"ab"));
        rig.backend.reply.extend([Head(413), Last(b"too large")]);
        assert_eq!((rig.run(), &rig.client.content[..]), (Some(Ok(Transferred::UploadCut)), &b"too large"[..]));
    });
}

#[test]
fn protocols_switch_only_on_an_offer_and_after_the_whole_body() {
    with_rig(get(), |rig| {
        rig.backend.reply.push_back(Head(101));
        assert_eq!(rig.run(), Some(Err((Reason::BackendResponse, Some(502)))));
    });
    for has_backend_closed in [false, true] {
        with_rig(post(&[("Upgrade", "tcp")]), |rig| {
            rig.backend.reply.push_back(Head(101));
            assert_eq!(rig.run(), None);
            rig.backend.has_closed = has_backend_closed;
            rig.client.upload.push_back(Last(b"abcd"));
            let end =
                if has_backend_closed { Err((Reason::BackendReset, Some(502))) } else { Ok(Transferred::Switched) };
            assert_eq!(rig.run(), Some(end));
        });
    }
}

#[test]
fn interim_replies_are_bounded() {
    with_rig(get(), |rig| {
        rig.backend.reply.extend([Head(102); 65]);
        assert_eq!((rig.run(), rig.client.statuses.len()), (Some(Err((Reason::BackendResponse, Some(502)))), 64));
    });
}

#[test]
fn whoever_leaves_at_any_step_no_message_that_is_cut_looks_whole() {
    let steps = [More(b"ab"), Last(b"cd"), Head(103), Head(200), More(b"ef"), Last(b"gh")];
    let leavers: [(fn(&mut Rig<'_>), _); 3] = [
        (|rig| rig.client.has_reset = true, (Reason::ClientReset, None)),
        (|rig| rig.backend.has_closed = true, (Reason::BackendReset, Some(502))),
        (|_| deadline::stop_all(), (Reason::Shutdown, None)),
    ];
    for (leave, failure) in leavers {
        for taken in 0..=steps.len() {
            with_rig(post(&[]), |rig| {
                for (index, &step) in steps[..taken].iter().enumerate() {
                    if index < 2 { &mut rig.client.upload } else { &mut rig.backend.reply }.push_back(step);
                    rig.run();
                }
                leave(rig);
                let is_whole = taken == steps.len();
                assert_eq!(rig.run(), Some(if is_whole { Ok(Transferred::Whole) } else { Err(failure) }), "{taken}");
                assert_eq!((rig.client.is_finished, rig.backend.has_whole_request), (is_whole, taken >= 2), "{taken}");
            });
        }
    }
}

#[test]
fn a_gathered_body_reaches_the_backend_whole_however_gathering_stops() {
    const BATCH: &[u8] = &[7; 16 << 10];
    const PAUSE: Duration = Duration::from_secs(2);
    for (batches, has_end, budget, stop) in [
        (0, true, 64 << 20, Gathered::Whole),
        (64, true, 64 << 20, Gathered::Whole),
        (66, true, 64 << 20, Gathered::TooLarge),
        (20, true, 256 << 10, Gathered::TooLarge),
        (3, false, 64 << 20, Gathered::TimedOut),
    ] {
        on_fresh_clock(|| {
            let mut request = request(Method::POST, BodyLength::Unknown, &[("Expect", "100-continue")]);
            let (budget, timer) = (MemoryBudget::new(budget), Deadline::after(IDLE));
            let mut body = GatheredBody::new(budget.charge([192, 0, 2, 1].into()));
            let mut client = FakeClient { upload: vec![More(BATCH); batches].into(), ..FakeClient::default() };
            client.upload.extend(has_end.then_some(Last(b"")));
            let stopped = {
                let mut gathering = pin!(body.gather(&mut request, &mut client, &timer, PAUSE));
                loop {
                    match gathering.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                        Poll::Ready(stopped) => break stopped.unwrap(),
                        Poll::Pending => deadline::advance(PAUSE / 2),
                    }
                }
            };
            assert!(stopped == stop && client.statuses == [100] && !request.expects_continue(), "{batches}");
            assert!(body.content.capacity() <= (1 << 20) + (32 << 10));
            with_gathered(&request, Some(body), |rig| {
                rig.client.upload.extend(client.upload.into_iter().chain((!has_end).then_some(Last(b""))));
                rig.run();
                assert!(rig.backend.has_whole_request && rig.backend.content == BATCH.repeat(batches), "{batches}");
            });
        });
    }
}
