//! What lies under a root and must not be served, and what must never be mixed.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::browser::Browser;
use crate::support::{Folder, Ringbolt};
use crate::{HUGE, begin_huge_download, site};

fn statuses<const N: usize>(server: &Ringbolt, targets: [&str; N]) -> [u16; N] {
    let mut browser = Browser::of(server);
    targets.map(|target| browser.get(target, &[]).status)
}

#[test]
fn no_key_that_the_configuration_names_is_served_by_any_name() {
    let folder = Folder::new();
    folder.issue("certs/a.pem", "a.test");
    let apart = rcgen::generate_simple_self_signed(["b.test".to_owned()]).unwrap();
    folder.write("b.crt", apart.cert.pem());
    folder.write("b.key", apart.signing_key.serialize_pem());
    assert!(folder.command("ticket-key tickets").status().unwrap().success());
    fs::set_permissions(folder.path("tickets"), Permissions::from_mode(0o644)).unwrap();
    symlink("site.pem", folder.path("link")).unwrap();
    fs::hard_link(folder.path("b.key"), folder.path("hard")).unwrap();
    let server =
        folder.serve("sessions.ticket_key_file = 'tickets'", "root = '.'\ncerts = ['site.pem', 'certs', 'b.crt']");
    server.folder.issue("certs/new.pem", "new.test");
    server.folder.issue("site.pem", "localhost");
    let secret = ["/site.pem", "/./site.pem", "/link", "/b.key", "/hard", "/certs/a.pem", "/certs/new.pem", "/tickets"];
    assert_eq!(statuses(&server, secret), [404; 8]);
    assert_eq!(statuses(&server, ["/b.crt"]), [200]);
}

#[test]
fn a_configuration_that_holds_a_pin_is_not_served_by_any_name() {
    let server = Ringbolt::start("", "root = '.'");
    assert_eq!(statuses(&server, ["/ringbolt.toml"]), [200]);
    server.folder.configure("# key = 'pkcs11:object=site?PIN-value=1234'", "root = '.'");
    symlink("ringbolt.toml", server.folder.path("link")).unwrap();
    fs::hard_link(server.folder.path("ringbolt.toml"), server.folder.path("hard")).unwrap();
    assert!(server.reload());
    server.wait_until("it is hidden", || statuses(&server, ["/ringbolt.toml", "/link", "/hard"]) == [404; 3]);
}

#[test]
#[ignore = "needs root"]
fn what_only_root_may_read_is_not_served_as_root() {
    let server = site("", "");
    server.folder.write("www/private/open", "");
    server.folder.write("www/backup.sql", "");
    fs::set_permissions(server.folder.path("www/private"), Permissions::from_mode(0o750)).unwrap();
    fs::set_permissions(server.folder.path("www/backup.sql"), Permissions::from_mode(0o640)).unwrap();
    assert_eq!(statuses(&server, ["/a.txt", "/backup.sql", "/private/open"]), [200, 403, 403]);
}

#[test]
fn a_request_after_an_overwrite_gets_the_new_file() {
    let server = site("shards = 1", "");
    let mut browser = Browser::of(&server);
    for (byte, size) in [(b'a', 100_000), (b'b', 200_000), (b'c', 200_000), (b'd', 50_000)] {
        fs::write(server.folder.path("www/app.js"), vec![byte; size]).unwrap();
        assert!(browser.get("/app.js", &[]).body == vec![byte; size]);
    }
}

#[test]
fn a_download_goes_on_when_its_file_is_renamed() {
    let server = site("", "");
    let (browser, _file) = begin_huge_download(&server);
    fs::rename(server.folder.path("www/huge"), server.folder.path("www/huge.old")).unwrap();
    assert_eq!(std::io::copy(&mut browser.0.take(HUGE), &mut std::io::sink()).unwrap(), HUGE);
}
