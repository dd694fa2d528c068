//! In an upgrade, established connections carry on in the new process, and neither peer can tell.

mod faults;
mod http;
mod http2;
mod metrics;
mod relays;
#[path = "../support/mod.rs"]
mod support;

use support::*;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    UserSpace,
    KernelTls,
}

macro_rules! in_both_modes {
    ($($module:ident::$test:ident,)*) => {
        mod user_space {$(
            #[test]
            fn $test() {
                super::$module::$test(super::Mode::UserSpace);
            }
        )*}

        mod kernel_tls {$(
            #[test]
            #[ignore = "needs kernel TLS"]
            fn $test() {
                super::$module::$test(super::Mode::KernelTls);
            }
        )*}
    };
}

in_both_modes! {
    relays::every_suite_moves_and_changes_keys,
    relays::stalled_relays_move,
    relays::half_closed_relays_move,
    relays::half_a_record_and_held_tickets_move,
    relays::busy_relays_move_with_a_tls_backend_and_passthrough,
    http::downloads_move_and_are_logged_once,
    http::idle_connections_and_websockets_move,
    http::an_event_stream_moves,
    http2::downloads_and_event_streams_move_with_their_connection,
    faults::a_kill_at_any_step_leaves_each_connection_whole_or_reset,
}

impl Mode {
    fn setting(self) -> &'static str {
        match self {
            Self::UserSpace => "ktls = 'off'",
            Self::KernelTls => "ktls = 'always'",
        }
    }

    fn serve(self, folder: Folder, top: &str, listener: &str) -> Ringbolt {
        let server = folder.serve(&format!("{}\n{top}", self.setting()), listener);
        assert!(self == Self::UserSpace || server.metric("ringbolt_ktls_available") == 1.0, "this kernel has no TLS");
        server
    }
}

/// Upgrades, and waits until the old process has exited.
#[track_caller]
fn replace_process(server: &Ringbolt) {
    let old = server.pid();
    assert!(server.upgrade(), "{}", server.log());
    server.wait_until("the old process has exited", || !is_running(old));
}

/// Waits until the server has moved some bytes, and moves no more.
fn wait_for_stall(server: &Ringbolt) {
    let mut readings = Vec::new();
    server.wait_until("the transfers have stalled", || {
        readings.push(server.metric("ringbolt_bytes_total"));
        readings.last_chunk::<8>().is_some_and(|last| last[0] > 0.0 && last[0] == last[7])
    });
}
