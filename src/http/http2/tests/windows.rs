//! Uploads by a client that keeps to our windows, on a fake clock.

use std::collections::VecDeque;
use std::time::Duration;

use super::*;
use crate::http::{BodyLength, Method, Request};

/// Our own client before our server. Bytes take `delay` steps of a millisecond each way.
struct Path {
    client: Core,
    server: Core,
    up: VecDeque<Vec<u8>>,
    down: VecDeque<Vec<u8>>,
    now: Duration,
    /// The server may grow its windows by this much more.
    budget: u32,
    /// For each stream: whether the server consumes it, and how much has come.
    streams: Vec<(StreamId, bool, usize)>,
}

impl Path {
    fn new(delay: usize, budget: u32) -> Self {
        let (client, server) = (Core::client(100), Core::server(Duration::ZERO, Vec::new()));
        let line = || vec![Vec::new(); delay].into();
        Self { client, server, up: line(), down: line(), now: Duration::ZERO, budget, streams: Vec::new() }
    }

    fn open(&mut self, is_consumed: bool) -> usize {
        let (target, authority) = ("/".into(), "a".into());
        let request =
            Request { method: Method::POST, target, authority, length: BodyLength::Unknown, ..Request::default() };
        self.streams.push((self.client.send_request(&request, true), is_consumed, 0));
        self.streams.len() - 1
    }

    /// The line carries 200 MB a second.
    fn run(&mut self, steps: usize) {
        static CONTENT: [u8; 200_000] = [0; _];
        for _ in 0..steps {
            self.now += Duration::from_millis(1);
            self.server.set_time(self.now);
            self.client.set_time(self.now);
            let mut room = CONTENT.len();
            for &(id, ..) in &self.streams {
                let count = self.client.send_window(id).unwrap().min(self.client.connection_window()).min(room);
                self.client.send_data(id, &CONTENT[..count], false);
                room -= count;
            }
            self.up.push_back(std::mem::take(&mut self.client.output));
            let bytes = self.up.pop_front().unwrap();
            for event in feed(&mut self.server, &bytes).unwrap() {
                assert!(!matches!(event, Event::Reset { .. } | Event::Refused), "{event:?}");
                let Event::Data { stream, content, .. } = event else { continue };
                let (_, is_consumed, count) = &mut self.streams[stream as usize / 2];
                *count += content.len();
                if *is_consumed {
                    let mut take = |more| self.budget.checked_sub(more).map(|left| self.budget = left).is_some();
                    self.server.consume(stream, content.len(), |more, _| take(more));
                }
            }
            self.down.push_back(std::mem::take(&mut self.server.output));
            feed(&mut self.client, &self.down.pop_front().unwrap()).unwrap();
            assert!(self.client.streams.iter().all(|stream| stream.send_window >= 0));
        }
    }
}

#[test]
fn a_window_grows_until_it_fills_a_long_path_and_no_further_than_its_budget() {
    for (budget, rates) in [(16 << 20, 190..201), (1 << 20, 10..22)] {
        let mut path = Path::new(25, budget);
        path.open(true);
        path.run(1000);
        let before = path.streams[0].2;
        path.run(200);
        let megabytes_a_second = (path.streams[0].2 - before) / 200_000;
        assert!(rates.contains(&megabytes_a_second), "{megabytes_a_second}");
    }
}

#[test]
fn a_stalled_window_does_not_grow() {
    let mut path = Path::new(25, 16 << 20);
    path.open(false);
    path.run(500);
    assert_eq!((path.streams[0].2, path.budget), (65_535, 16 << 20));
}

#[test]
fn any_number_of_stalled_uploads_leaves_room_for_another_within_a_mebibyte() {
    for (stalled, delay) in [(2, 0), (8, 1), (9, 5), (99, 0), (99, 5)] {
        let mut path = Path::new(delay, 0);
        for _ in 0..stalled {
            path.open(false);
        }
        path.run(100);
        let healthy = path.open(true);
        path.run(100);
        assert!(path.streams[healthy].2 > 10_000, "{stalled}: {}", path.streams[healthy].2);
        assert!(path.server.inflow.held <= 768 << 10, "{stalled}: {}", path.server.inflow.held);

        // Once the others are consumed, the windows are wide again.
        for (id, is_consumed, count) in &mut path.streams[..stalled] {
            path.server.consume(*id, *count, |_, _| false);
            *is_consumed = true;
        }
        path.run(50);
        assert_eq!(path.client.peer.unwrap().initial_window, 65_535);
    }
}

#[test]
fn the_connections_window_comes_back_for_padding_and_for_streams_that_are_closed() {
    let mut core = server();
    let mut window = 512 << 10;
    for id in (1..2000).step_by(2) {
        let padded = frame(kind::DATA, flag::PADDED, id, &[255; 1000]);
        feed(&mut core, &[post(id, &[]), padded.clone()].concat()).unwrap();
        core.close(id, ErrorCode::CANCEL);
        feed(&mut core, &padded).unwrap();
        let updates = sent(&mut core).into_iter().filter(|it| it.0.kind == kind::WINDOW_UPDATE && it.0.stream == 0);
        window = window + updates.map(|it| frame::number(&it.1)).sum::<u32>() - 2000;
        assert!((200 << 10..=512 << 10).contains(&window));
    }
}
