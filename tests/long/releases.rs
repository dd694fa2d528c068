//! Upgrades from an earlier release to this tree and back, under load. `scripts/releases` runs it.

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
    folder.configure(if is_root { "user = 'nobody'" } else { "" }, &format!("{}\n{web}", backend.setting()));
    let program = folder.path("program");
    symlink(&earlier, &program).unwrap();
    let command = folder.command_of(program.to_str().unwrap(), "serve --config ringbolt.toml");
    let server = folder.launch(command);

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
    println!("no connection failed, sessions resumed, and every old process has exited");
}
