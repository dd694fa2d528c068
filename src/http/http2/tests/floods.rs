//! Each known flood ends the connection after a bounded number of frames, or holds bounded memory.

use std::time::Duration;

use super::super::frame::kind::*;
use super::*;
use crate::http::decoded_head::BadHead;
use crate::http::{Fields, Response};

/// Feeds `next(0)`, `next(1)` and so on, and closes each stream that is reset. Returns how many were taken.
fn rounds_until_calmed(mut core: Core, mut next: impl FnMut(&mut Core, u32) -> Vec<u8>) -> u32 {
    for round in 0..20_000 {
        let bytes = next(&mut core, round);
        match feed(&mut core, &bytes) {
            Ok(events) => events.iter().for_each(|event| match event {
                Event::Reset { stream, .. } | Event::Request { stream, request: Err(_), .. } => {
                    core.close(*stream, ErrorCode::CANCEL)
                }
                _ => {}
            }),
            Err(error) => {
                assert_eq!(error.code, ErrorCode::ENHANCE_YOUR_CALM, "{error:?}");
                return round;
            }
        }
        assert!(core.output.len() < 200 << 10);
    }
    panic!("the flood was never ended");
}

fn with(frames: &[u8]) -> Core {
    let mut core = server();
    feed(&mut core, frames).unwrap();
    core
}

/// This adds a field of 4,000 bytes to the table.
fn large_entry() -> Vec<u8> {
    [&[0x40, 1, b'a', 0x7f, 0xa1, 0x1e][..], &[b'v'; 4000]].concat()
}

#[test]
fn frames_that_do_no_work_are_limited() {
    for flood in [
        frame(PING, 0, 0, &[0; 8]),
        frame(PING, flag::ACK, 0, &[0; 8]),
        frame(SETTINGS, 0, 0, &[]),
        frame(PRIORITY, 0, 3, &[0; 5]),
        frame(DATA, 0, 1, &[]),
        frame(99, 0, 0, &[]),
        window_update(0, 1),
    ] {
        let rounds = rounds_until_calmed(with(&post(1, &[])), |_, _| flood.clone());
        assert!((2000..2010).contains(&rounds), "{flood:?}: {rounds}");
    }
}

#[test]
fn keep_alive_pings_and_the_window_updates_of_a_download_are_no_flood() {
    let mut core = with(&get(1));
    for tenth in 0..10_000 {
        core.set_time(Duration::from_millis(100 * tenth));
        feed(&mut core, &frame(PING, 0, 0, &[0; 8])).unwrap();
    }
    for _ in 0..10_000 {
        core.send_data(1, &[0; 20], false);
        feed(&mut core, &[window_update(0, 20), window_update(1, 20), frame(PING, 0, 0, &[0; 8])].concat()).unwrap();
    }
}

#[test]
fn a_dribbled_window_is_a_flood() {
    let rounds = rounds_until_calmed(with(&[setting(4, 0), get(1)].concat()), |core, _| {
        core.send_data(1, &[0][..core.send_window(1).unwrap()], false);
        window_update(1, 1)
    });
    assert!(rounds < 2010);
}

#[test]
fn resets_by_either_side_are_limited() {
    let provocations: [fn(u32) -> Vec<u8>; 4] = [
        |id| [get(id), cancel(id)].concat(),
        |id| [get(id), window_update(id, 0)].concat(),
        |id| [get(id), frame(DATA, 0, id, b"x")].concat(),
        |id| post(id, &[("A", "")]),
    ];
    for provoke in provocations {
        assert_eq!(rounds_until_calmed(server(), |_, round| provoke(2 * round + 1)), 512);
    }
}

#[test]
fn replies_and_time_allow_further_resets() {
    let mut core = server();
    for round in 0..2000 {
        let [first, second, third] = [1, 3, 5].map(|id| 6 * round + id);
        feed(&mut core, &[get(first), get(second), get(third), cancel(first)].concat()).unwrap();
        core.send_response(second, &Response::default(), true);
        core.set_time(Duration::from_secs((round + 1).into()));
        feed(&mut core, &cancel(third)).unwrap();
        [first, second, third].into_iter().for_each(|id| core.close(id, ErrorCode::CANCEL));
    }
}

#[test]
fn a_reset_stream_counts_until_its_work_has_ended() {
    let mut core = with(&(0..128).flat_map(|n| [get(2 * n + 1), cancel(2 * n + 1)].concat()).collect::<Vec<_>>());
    assert!(matches!(feed(&mut core, &get(257)).unwrap()[..], [Event::Refused]));
    core.close(1, ErrorCode::CANCEL);
    assert!(matches!(feed(&mut core, &get(259)).unwrap()[..], [Event::Request { .. }]));
    assert!(rounds_until_calmed(core, |_, round| get(261 + 2 * round)) < 2600);
}

#[test]
fn a_head_that_never_ends_is_limited() {
    for (size, most) in [(0, 2000), (1, 2000), (16_384, 10)] {
        let rounds =
            rounds_until_calmed(with(&frame(HEADERS, 0, 1, &[])), |_, _| frame(CONTINUATION, 0, 1, &vec![0; size]));
        assert!(rounds <= most, "{size}: {rounds}");
    }
}

#[test]
fn heads_that_expand_from_the_table_are_held_to_a_budget() {
    let expanding = |id, copies| frame(HEADERS, END, id, &[block(&GET), vec![0x80 | 62; copies]].concat());
    let primed = || with(&frame(HEADERS, END, 1, &[block(&GET), large_entry()].concat()));
    let mut core = primed();
    let bytes: Vec<u8> = (1..100).flat_map(|n| expanding(2 * n + 1, 8)).collect();
    let taken = feed(&mut core, &bytes).unwrap().iter().filter(|event| matches!(event, Event::Request { .. })).count();
    assert!(taken == 22 && core.memory() <= 768 << 10 && !core.has_room_for_head(), "{taken}");

    let bytes = expanding(3, 9);
    let too_large = BadHead::Refused(::http::StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE);
    assert!(
        matches!(&feed(&mut primed(), &bytes).unwrap()[..], [Event::Request { request: Err(it), .. }] if *it == too_large)
    );
    assert!(rounds_until_calmed(primed(), |_, round| expanding(2 * round + 3, 250)) < 10);
    assert_eq!(rounds_until_calmed(primed(), |_, _| expanding(3, 16_000)), 0);
}

#[test]
fn a_held_request_waits_with_all_that_follows_it() {
    let mut core = with(&post(1, &[]));
    core.intake = Intake::Hold;
    let bytes = [frame(DATA, 0, 1, b"x"), get(3), cancel(1)].concat();
    let mut input = &bytes[..];
    assert!(matches!(core.receive(&mut input), Ok(Some(Event::Data { .. }))));
    assert!(matches!(core.receive(&mut input), Ok(None)) && core.is_holding());
    core.intake = Intake::Accept;
    assert!(matches!(feed(&mut core, input).unwrap()[..], [Event::Request { .. }, Event::Reset { .. }]));
}

#[test]
fn an_inbox_gives_back_any_pieces_in_order() {
    let (mut random, mut inbox) = (fastrand::Rng::with_seed(1), ReceiveBuffer::default());
    let (mut pushed, mut read) = (Vec::new(), Vec::<u8>::new());
    for _ in 0..2000 {
        let most = random.choice([2, 3000]).unwrap();
        let mut bytes = vec![0; random.usize(..most)];
        random.fill(&mut bytes);
        if random.bool() {
            inbox.push(&bytes, false);
            pushed.extend(bytes);
        } else {
            let (count, trailers) = inbox.read(&mut bytes);
            assert!(trailers.is_none());
            read.extend(&bytes[..count]);
        }
    }
    inbox.push(&[], true);
    let mut rest = vec![0; pushed.len() - read.len()];
    assert_eq!(inbox.read(&mut rest), (rest.len(), Some(Fields::default())));
    assert!([read, rest].concat() == pushed);
}
