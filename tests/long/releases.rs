//! Upgrades from an earlier release to this tree and back, under load, and with the ACME storage that the release has made.
//! `scripts/releases` runs it.

#[allow(dead_code)]
#[path = "../acme/mock.rs"]
mod mock;
#[path = "../support/mod.rs"]
mod support;

use std::os::unix::fs::symlink;

use support::frames::{Frames, HEADERS, SETTINGS};
use support::*;

fn main() {
    let earlier = std::env::args().nth(1).expect("give the path of an earlier release's program");
    let earlier = std::fs::canonicalize(earlier).unwrap();
    let current = std::fs::canonicalize(std::env::var("RINGBOLT").unwrap()).unwrap();
    let backend = EchoBackend::new();
    let folder = Folder::new();
    let is_root = rustix::process::geteuid().is_root();
    let text = "0123456789".repeat(100_000);
    folder.write("www/file", &text);
    let web = "[[listener.route]]\nnames = ['web']\nmode = 'http'\nroot = 'www'";
    let ca = mock::MockCa::new();
    let top = format!("{}\n{}", if is_root { "user = 'nobody'" } else { "" }, ca.table());
    let ordered = format!("[[listener.route]]\nacme = ['a.test']\n{}", backend.setting());
    folder.configure(&top, &format!("{}\n{web}\n{ordered}", backend.setting()));
    let program = folder.path("program");
    symlink(&earlier, &program).unwrap();
    let command = folder.command_of(program.to_str().unwrap(), "serve --config ringbolt.toml");
    let server = folder.launch(command);

    let is_served = |number: usize| {
        let issued = ca.state().issued.get(number).cloned();
        (0..16).all(|_| Some(Offer::new().name("a.test").connect(server.address()).unwrap().certificate()) == issued)
    };
    server.wait_until("the release serves the CA's certificate", || is_served(0));

    let offer = Offer::new();
    let load = Load::on(server.address());
    let mut held = Vec::new();
    let mut downloads = Vec::new();
    let mut pids = Vec::new();
    for next in [&current, &current, &earlier, &current] {
        held.push(offer.connect(server.address()).unwrap());
        // This download has no window, and so is under way in every later upgrade.
        let mut frames = Frames::over(Offer::new().name("web").alpn(&["h2"]).connect(server.address()).unwrap());
        frames.authority = "web";
        frames.send(SETTINGS, 0, 0, &[0, 4, 0, 0, 0, 0]);
        frames.get("/file");
        frames.wait_for(HEADERS);
        downloads.push(frames);
        pids.push(server.pid());
        let accepted = server.metric("ringbolt_connections_accepted_total");
        std::fs::remove_file(&program).and_then(|()| symlink(next, &program)).unwrap();
        assert!(server.upgrade(), "{}", server.log());
        assert!(accepted > 0.0 && server.metric("ringbolt_connections_accepted_total") >= accepted);
        load.wait_for_progress();
        for client in &mut held {
            client.echo(&payload(100_000));
        }
        assert!(offer.connect(server.address()).unwrap().is_resumed());
        assert!(is_served(0));
        println!("upgraded to {}", next.display());
    }
    load.finish();
    for mut frames in downloads {
        frames.widen_windows();
        assert!(frames.body(1).unwrap() == text);
    }
    for mut client in held {
        client.half_close();
        assert_eq!(client.read_rest(), (vec![], true));
    }
    server.wait_until("every old process has exited", || !pids.iter().any(|&pid| is_running(pid)));
    assert_eq!(ca.state().order_requests.len(), 1);
    std::fs::remove_file(ca.stored("certificates/a.test.pem")).unwrap();
    std::fs::remove_file(ca.stored("orders/a.test.json")).unwrap();
    assert!(server.upgrade());
    server.wait_until("this tree has ordered a certificate", || is_served(1));
    assert_eq!(ca.state().accounts, 1);
    println!("no connection failed, sessions resumed, the certificate and account were kept, and old processes exited");
}
