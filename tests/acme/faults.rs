//! Wrong clocks, lost files and a CA that fails cost no certificate and stall no renewal.

use std::fs;

use serde_json::{Value, json};

use crate::mock::{DAY, HOUR, MockCa, Reply, now};
use crate::support::Ringbolt;
use crate::{OK, served, start};

const LISTENER: &str = "acme = ['a.test']\nroot = '.'";
const STATE: &str = "orders/a.test.json";
const CERTIFICATE: &str = "certificates/a.test.pem";
const PAST_WINDOW: [&str; 2] = ["2020-01-01T00:00:00Z", "2020-01-02T00:00:00Z"];
const FAILURES: &str = "ringbolt_acme_failures";
const RENEWAL: &str = "ringbolt_acme_renewal_timestamp_seconds";

fn serve(ca: &MockCa) -> Ringbolt {
    start(&ca.table(), LISTENER)
}

/// Waits until the CA has issued `count` certificates and the last is served.
#[track_caller]
fn wait_for_certificate(server: &Ringbolt, ca: &MockCa, count: usize) {
    server.wait_until("the certificate is served", || {
        let expected = ca.state().issued.get(count - 1).cloned();
        expected.is_some_and(|expected| (0..16).all(|_| served(server, "a.test") == expected))
    });
    assert_eq!(ca.state().issued.len(), count);
}

fn stored_state(ca: &MockCa) -> Value {
    serde_json::from_slice(&fs::read(ca.stored(STATE)).unwrap()).unwrap()
}

fn change_state(ca: &MockCa, changes: Value) {
    let mut state = stored_state(ca);
    state.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(ca.stored(STATE), state.to_string()).unwrap();
}

/// Returns a CA whose storage holds a certificate of this age. No server runs, and no wait is stored.
fn with_certificate_aged(seconds: i64) -> MockCa {
    let ca = MockCa::new();
    ca.state().backdating = seconds;
    wait_for_certificate(&serve(&ca), &ca, 1);
    ca.state().backdating = 0;
    change_state(&ca, json!({ "retry_at": 0, "ask_again_at": 0 }));
    ca
}

/// Returns a CA that suggests renewing its stored certificate at once.
fn with_past_window() -> MockCa {
    let ca = with_certificate_aged(DAY);
    ca.state().window = Some(PAST_WINDOW.map(String::from));
    ca
}

/// Says for each request for an order, after the first, whether it named the certificate that it replaces.
fn replacements(ca: &MockCa) -> Vec<bool> {
    let state = ca.state();
    state.order_requests[1..].iter().map(|request| request["replaces"] == state.asked_about[0]).collect()
}

#[test]
fn times_from_a_clock_that_was_ahead_do_not_stop_renewal() {
    let year = now() + 365 * DAY;
    for changes in [
        json!({ "retry_at": year, "ask_again_at": year, "failures": 1, "saved_at": 0 }),
        json!({ "retry_at": now() + 3 * DAY, "saved_at": now() + 3 * DAY }),
        json!({ "retry_at": u64::MAX, "ask_again_at": u64::MAX, "failures": u32::MAX }),
    ] {
        let ca = with_past_window();
        change_state(&ca, changes);
        let server = serve(&ca);
        wait_for_certificate(&server, &ca, 2);
        server.wait_for_log("was written by a clock that was ahead");
    }
}

#[test]
fn failures_under_a_wrong_clock_raise_no_alert_once_nothing_is_due() {
    let ca = with_certificate_aged(DAY);
    change_state(&ca, json!({ "retry_at": now() + 365 * DAY, "failures": 3 }));
    let server = serve(&ca);
    server.wait_until("the name has been looked at", || server.metric(RENEWAL) > 0.0);
    assert_eq!((server.metric(FAILURES), ca.state().issued.len()), (0.0, 1));
}

#[test]
fn a_clock_that_is_behind_costs_no_certificate() {
    let ca = with_certificate_aged(80 * DAY);
    ca.state().clock_offset = 2 * HOUR;
    let server = serve(&ca);
    wait_for_certificate(&server, &ca, 2);
    server.wait_for_log("check this machine's clock");
}

#[test]
fn a_certificate_that_is_not_valid_yet_is_kept_for_later() {
    let ca = with_certificate_aged(80 * DAY);
    ca.state().clock_offset = 2 * HOUR;
    ca.state().omits_date = true;
    let server = serve(&ca);
    server.wait_for_metric(FAILURES, 1);
    assert_eq!(served(&server, "a.test"), ca.state().issued[0]);
    assert!(stored_state(&ca)["retry_at"].as_i64().unwrap() > now() + HOUR);
    drop(server);

    ca.state().omits_date = false;
    change_state(&ca, json!({ "retry_at": 0 }));
    wait_for_certificate(&serve(&ca), &ca, 2);
}

#[test]
fn a_clock_that_is_ahead_orders_only_once() {
    let ca = MockCa::new();
    ca.state().clock_offset = -365 * DAY;
    wait_for_certificate(&serve(&ca), &ca, 1);
    assert!(stored_state(&ca)["retry_at"].as_i64().unwrap() > now() + 6 * DAY);
}

#[test]
fn renewal_information_is_not_asked_for_after_expiry() {
    let ca = with_certificate_aged(DAY);
    let mut params = rcgen::CertificateParams::new(["a.test".to_owned()]).unwrap();
    params.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let key = rcgen::KeyPair::generate().unwrap();
    fs::write(ca.stored(CERTIFICATE), params.self_signed(&key).unwrap().pem() + &key.serialize_pem()).unwrap();
    ca.state().window = Some(PAST_WINDOW.map(String::from));
    ca.fail("new-order", Reply::problem(429, "rateLimited").with("Retry-After", HOUR));
    serve(&ca).wait_for_log("rateLimited");
    assert_eq!(ca.state().asked_about, [""; 0]);
}

#[test]
fn a_lost_certificate_is_ordered_again_at_a_start() {
    let ca = MockCa::new();
    wait_for_certificate(&serve(&ca), &ca, 1);
    fs::write(ca.stored(CERTIFICATE), "").unwrap();
    wait_for_certificate(&serve(&ca), &ca, 2);
    fs::remove_file(ca.stored(CERTIFICATE)).unwrap();
    wait_for_certificate(&serve(&ca), &ca, 3);
}

#[test]
fn a_certificate_that_is_lost_while_it_is_served_stays_until_the_next() {
    let ca = MockCa::new();
    let server = serve(&ca);
    wait_for_certificate(&server, &ca, 1);
    fs::write(ca.stored(CERTIFICATE), "").unwrap();
    ca.fail("new-order", Reply::problem(503, "serverInternal"));
    // New settings make the server look at the storage before its minute is over.
    server.folder.configure(&format!("{}email = 'a@a.test'", ca.table()), LISTENER);
    assert!(server.reload());
    server.wait_for_log("answered 503");
    let certificate = served(&server, "a.test");
    assert!(ca.state().issued.contains(&certificate));
    wait_for_certificate(&server, &ca, 2);
}

#[test]
fn the_old_cas_certificate_is_served_until_the_new_ca_has_issued() {
    let (old, new) = (MockCa::new(), MockCa::new());
    (0..100).for_each(|_| new.fail("new-order", Reply::problem(503, "serverInternal")));
    let server = serve(&old);
    wait_for_certificate(&server, &old, 1);
    let table = new.table_with_storage_of(&old);
    // The first table changes the storage as well.
    for table in [&new.table(), &table] {
        server.folder.configure(table, LISTENER);
        assert!(server.reload());
        assert_eq!(served(&server, "a.test"), old.state().issued[0]);
    }
    assert!(server.upgrade());
    assert_eq!(served(&server, "a.test"), old.state().issued[0]);
    drop(server);

    let server = start(&table, LISTENER);
    assert_eq!(served(&server, "a.test"), old.state().issued[0]);
    drop(server);
    new.state().faults.clear();
    for folder in fs::read_dir(old.folder.path("storage/v1")).unwrap() {
        let _ = fs::remove_file(folder.unwrap().path().join(STATE));
    }
    wait_for_certificate(&start(&table, LISTENER), &new, 1);
}

#[test]
fn an_order_outlasts_a_rate_limit_at_every_step() {
    let limited = || Reply::problem(429, "rateLimited").with("Retry-After", 1);
    for faults in [
        vec![("certificate", limited())],
        vec![("certificate", Reply::problem(404, "malformed")), ("order", limited())],
        vec![("finalize", limited())],
    ] {
        let ca = MockCa::new();
        faults.into_iter().for_each(|(resource, reply)| ca.fail(resource, reply));
        wait_for_certificate(&serve(&ca), &ca, 1);
        let state = ca.state();
        assert!(state.order_requests.len() == 1 && state.faults.values().all(|left| left.is_empty()));
    }
}

#[test]
fn an_order_that_cannot_go_on_is_replaced_at_once() {
    for loses_key in [true, false] {
        let ca = MockCa::new();
        ca.fail("finalize", Reply::problem(503, "serverInternal").with("Retry-After", HOUR));
        serve(&ca).wait_for_metric(FAILURES, 1);
        change_state(&ca, json!({ "retry_at": 0 }));
        if loses_key {
            fs::write(ca.stored("orders/a.test.key"), "").unwrap();
        } else {
            ca.fail("order", Reply::problem(404, "malformed"));
        }
        let server = serve(&ca);
        wait_for_certificate(&server, &ca, 1);
        assert!(!server.log().contains("cannot get"), "{}", server.log());
    }
}

#[test]
fn a_huge_retry_after_is_bounded() {
    let ca = MockCa::new();
    ca.fail("finalize", Reply::processing(&ca.base));
    ca.fail("order", Reply::processing(&ca.base).with("Retry-After", u64::MAX));
    serve(&ca).wait_for_metric(FAILURES, 1);
    let wait = stored_state(&ca)["retry_at"].as_i64().unwrap() - now();
    assert!((6 * DAY..=7 * DAY).contains(&wait), "{wait}");
}

#[test]
fn eight_names_replace_a_lost_account_with_one() {
    let ca = with_certificate_aged(DAY);
    let lost = fs::read(ca.stored("account.json")).unwrap();
    ca.state().lost_accounts = 1;
    ca.state().held_requests = 8;
    let names: Vec<_> = (0..8).map(|index| format!("{index}.test")).collect();
    let server = start(&ca.table(), &format!("acme = {names:?}\nroot = '.'"));
    server.wait_for_metric(OK, 8);
    assert_eq!(ca.state().accounts, 2);
    assert_eq!(fs::read(ca.stored("account.json.old")).unwrap(), lost);
}

#[test]
fn a_deactivated_account_gets_a_hint_that_works() {
    let ca = with_certificate_aged(80 * DAY);
    ca.state().deactivated_accounts = 1;
    let server = serve(&ca);
    server.wait_for_metric(FAILURES, 1);
    let files = ["account.json", STATE].map(|file| ca.stored(file));
    server.wait_for_log(&format!("deactivated, remove {} and {}", files[0].display(), files[1].display()));
    assert_eq!(ca.state().accounts, 1);
    files.iter().for_each(|file| fs::remove_file(file).unwrap());
    wait_for_certificate(&server, &ca, 2);
}

#[test]
fn replaces_outlasts_an_outage() {
    let ca = with_past_window();
    ca.fail("new-order", Reply::problem(503, "serverInternal"));
    wait_for_certificate(&serve(&ca), &ca, 2);
    assert_eq!(replacements(&ca), [true, true]);

    let ca = with_certificate_aged(80 * DAY);
    ca.state().window = Some(PAST_WINDOW.map(String::from));
    ca.fail("renewal", Reply::problem(503, "serverInternal"));
    wait_for_certificate(&serve(&ca), &ca, 2);
    assert_eq!(replacements(&ca), [true]);
}

#[test]
fn replaces_is_left_out_if_the_ca_will_not_have_it() {
    for (fault, failures) in [
        (Some(Reply::problem(409, "alreadyReplaced")), 0),
        (Some(Reply::problem(403, "unauthorized")), 0),
        (Some(Reply::problem(500, "serverInternal")), 8),
        (None, 0),
    ] {
        let ca = with_past_window();
        change_state(&ca, json!({ "failures": failures, "suggested_renewal": 1 }));
        match fault {
            Some(fault) => ca.fail("new-order", fault),
            None => ca.state().ignores_replaces = true,
        }
        let server = serve(&ca);
        wait_for_certificate(&server, &ca, 2);
        assert_eq!(replacements(&ca), [true, false]);
        assert!(!server.log().contains("cannot get"), "{}", server.log());
    }
}

#[test]
fn a_window_may_have_a_time_zone_offset() {
    let ca = with_certificate_aged(DAY);
    let moment = now() + 10 * DAY;
    let local = |seconds: i64, offset: &str| {
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds as u64);
        humantime::format_rfc3339_seconds(time).to_string().replace('Z', offset)
    };
    ca.state().window = Some([local(moment + 2 * HOUR, "+02:00"), local(moment + 1 - 5 * HOUR, "-05:00")]);
    let server = serve(&ca);
    server.wait_for_metric(RENEWAL, moment as usize);
    server.wait_for_log("https://ca.test/why");
}

#[test]
fn renewal_information_the_profile_and_retry_after_are_followed() {
    let ca = with_past_window();
    ca.fail("new-order", Reply::problem(429, "rateLimited").with("Retry-After", HOUR));
    let server = start(&format!("{}profile = 'shortlived'", ca.table()), LISTENER);
    server.wait_for_metric(FAILURES, 1);
    assert_eq!(replacements(&ca), [true]);
    assert_eq!(ca.state().order_requests[1]["profile"], "shortlived");
    assert!(stored_state(&ca)["retry_at"].as_i64().unwrap() > now() + 3000);
    assert_eq!(served(&server, "a.test"), ca.state().issued[0]);
}

/// The state as release 0.2.0 reads and writes it.
#[derive(serde::Deserialize, serde::Serialize)]
struct FirstState {
    order: Option<String>,
    failures: u32,
    refusals: u32,
    retry_at: u64,
    last_error: Option<String>,
    certificate: Option<String>,
    suggested_renewal: Option<u64>,
    ask_again_at: u64,
}

#[test]
fn an_order_goes_on_after_the_first_release_has_rewritten_its_state() {
    let ca = with_past_window();
    ca.fail("certificate", Reply::problem(503, "serverInternal").with("Retry-After", HOUR));
    serve(&ca).wait_for_metric(FAILURES, 1);
    let first: FirstState = serde_json::from_value(stored_state(&ca)).unwrap();
    assert!(first.order.is_some() && first.last_error.is_some());
    assert!(first.certificate.is_some() && first.suggested_renewal.is_some());
    fs::write(ca.stored(STATE), serde_json::to_vec(&first).unwrap()).unwrap();
    serve(&ca).wait_for_metric(FAILURES, 1);
    assert_eq!(stored_state(&ca)["retry_at"], first.retry_at);

    change_state(&ca, json!({ "retry_at": 0 }));
    wait_for_certificate(&serve(&ca), &ca, 2);
    let state = ca.state();
    assert_eq!((state.accounts, state.order_requests.len()), (1, 2));
}
