//! The docs name every key and only pages that exist, and the configurations and commands of their tasks work.

mod support;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use support::Folder;

const TASKS: &str = include_str!("../docs/tasks.md");
const WEB_APPLICATION: &str = "A web application with automatic certificates";
const MIRROR: &str = "A download mirror";
const TCP_SERVICE: &str = "A TCP service with client certificates";
const STARTTLS: &str = "PostgreSQL and mail";
const WILDCARD: &str = "A wildcard certificate";
const HITCH: &str = "Replacing hitch";

fn files(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let found = entries.flat_map(|path| if path.is_dir() { files(&path, ending) } else { vec![path] });
    found.filter(|path| path.extension().is_some_and(|found| found == ending)).collect()
}

fn text_of(folder: &str, ending: &str) -> String {
    files(Path::new(folder), ending).iter().map(|path| fs::read_to_string(path).unwrap()).collect()
}

#[test]
fn every_configuration_key_is_documented() {
    let docs = text_of("docs", "md");
    let schema = ["process", "listener", "backends", "sites"]
        .map(|file| fs::read_to_string(format!("src/config/schema/{file}.rs")).unwrap());
    // A block of `fields` holds settings that are no keys.
    let schema = schema.concat();
    let parts = schema.split("\n    fields {").enumerate();
    let schema: String =
        parts.map(|(at, part)| if at == 0 { part } else { part.split_once("\n    }").unwrap().1 }).collect();
    let fields = schema.lines().filter_map(|line| line.trim().trim_start_matches("pub ").split_once(": "));
    let keys: Vec<&str> =
        fields.map(|(key, _)| key).filter(|key| key.chars().all(|c| c.is_alphanumeric() || c == '_')).collect();
    assert!(keys.contains(&"shards") && keys.contains(&"client_ca"), "{keys:?}");
    for key in keys {
        let forms =
            [format!("`{key}`"), format!(".{key}`"), format!("`{key}."), format!("{key} = "), format!("{key}]")];
        assert!(forms.iter().any(|form| docs.contains(form)), "{key} is not in docs/");
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        heading
            .trim()
            .to_lowercase()
            .replace(' ', "-")
            .replace(|letter: char| letter != '-' && !letter.is_alphanumeric(), "")
    };
    let top_pages = ["README.md", "CHANGELOG.md", "SECURITY.md"].map(PathBuf::from);
    for page in files(Path::new("docs"), "md").into_iter().chain(top_pages) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line.trim_start_matches('#')) == wanted)
            };
            assert!(target.exists() && (wanted.is_empty() || has_anchor()), "{}: {link}", page.display());
        }
    }
}

/// Returns a task's code blocks in one language.
fn blocks(task: &str, language: &str) -> Vec<&'static str> {
    let section = TASKS.split("\n## ").find(|section| section.starts_with(task));
    let fenced = section.unwrap_or_else(|| panic!("docs/tasks.md has no section {task:?}")).split("```");
    fenced.skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// Moves the system's paths into `folder`, and replaces the package's user with the one who runs the test.
fn relocated(text: &str, folder: &Folder) -> String {
    let storage = "[acme]\nstorage = \"/var/lib/ringbolt/acme\"\n";
    let user = format!("user = \"{}\"", rustix::process::geteuid().as_raw());
    let text = text.replace("[acme]\n", storage).replace("user = \"ringbolt\"", &user);
    let tops = ["etc", "run", "srv", "usr", "var"];
    tops.iter()
        .fold(text, |text, top| text.replace(&format!("\"/{top}/"), &format!("\"{}/", folder.path(top).display())))
}

/// Returns whether the command succeeded, and all that it printed.
fn run(mut command: Command) -> (bool, String) {
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

/// The task's configuration must pass `ringbolt check`. Returns what `check` printed.
#[track_caller]
fn check(task: &str, folder: &Folder) -> String {
    folder.write("ringbolt.toml", relocated(blocks(task, "toml")[0], folder));
    let (is_good, text) = run(folder.command("check --config ringbolt.toml"));
    assert!(is_good && text.contains("The configuration is good."), "{task}: {text}");
    // The docs prepare the reader for this warning, and for no other.
    assert!(
        text.lines().all(|line| !line.contains("warning") || line.contains("no certificate yet")),
        "{task}: {text}"
    );
    text
}

fn write_pair(folder: &Folder, certificate_file: &str, key_file: &str, host: &str) {
    let issued = rcgen::generate_simple_self_signed([host.to_owned()]).unwrap();
    folder.write(certificate_file, issued.cert.pem());
    folder.write(key_file, issued.signing_key.serialize_pem());
}

#[test]
fn no_configuration_of_a_task_goes_untested() {
    assert_eq!(
        [WEB_APPLICATION, MIRROR, TCP_SERVICE, STARTTLS, WILDCARD, HITCH].map(|task| blocks(task, "toml").len()),
        [1; 6]
    );
    assert_eq!(TASKS.matches("```toml").count(), 6, "give the new configuration in docs/tasks.md a test");
}

#[test]
fn every_recipe_passes_check() {
    let folder = Folder::new();
    write_pair(&folder, "site.pem", "site.key", "*.example.com");
    for file in ["srv/app/index.html", "srv/django/static/a.css", "srv/pages/down.html", "etc/ringbolt/htpasswd"] {
        folder.write(file, "");
    }
    let fenced = include_str!("../docs/recipes.md").split("```toml\n").skip(1);
    let blocks: Vec<_> = fenced.map(|rest| rest.split("```").next().unwrap()).collect();
    assert_eq!(blocks.len(), 8);
    for recipe in &blocks[1..] {
        folder.write("ringbolt.toml", relocated(&[blocks[0], recipe].concat(), &folder));
        let (is_good, text) = run(folder.command("check --config ringbolt.toml"));
        assert!(is_good && !text.contains("warning"), "{recipe}\n{text}");
    }
}

#[test]
fn the_web_application_passes_check() {
    let folder = Folder::new();
    folder.write("srv/www/static/a.css", "");
    assert!(check(WEB_APPLICATION, &folder).contains("www.example.com has no certificate yet"));
}

#[test]
fn postgresql_and_mail_pass_check() {
    let folder = Folder::new();
    folder.issue("etc/ringbolt/certs/site.pem", "db.example.com");
    assert!(check(STARTTLS, &folder).contains("db.example.com"));
}

#[test]
fn the_wildcard_passes_check() {
    let folder = Folder::new();
    let script = folder.write("usr/local/bin/set-txt", blocks(WILDCARD, "sh")[0]);
    folder.write("ringbolt.toml", relocated(blocks(WILDCARD, "toml")[0], &folder));
    assert!(run(folder.command("check --config ringbolt.toml")).1.contains("make it executable"));
    fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
    assert!(check(WILDCARD, &folder).contains("*.example.com has no certificate yet"));
}

#[test]
fn the_download_mirror_passes_check() {
    let folder = Folder::new();
    let live = "etc/letsencrypt/live/mirror.example.com";
    write_pair(&folder, &format!("{live}/fullchain.pem"), &format!("{live}/privkey.pem"), "mirror.example.com");
    folder.write("srv/mirror/hello.txt", "");
    assert!(check(MIRROR, &folder).contains("for mirror.example.com"));
}

#[test]
fn the_tcp_service_passes_check() {
    let folder = Folder::new();
    write_pair(&folder, "server.crt", "server.key", "redis.example.com");
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    folder.write("ca.crt", ca.self_signed(&KeyPair::generate().unwrap()).unwrap().pem());
    assert!(check(TCP_SERVICE, &folder).contains("for redis.example.com"));
}

#[test]
fn the_replacement_for_hitch_passes_check_and_agrees_with_convert() {
    let folder = Folder::new();
    folder.issue("etc/hitch/site.pem", "example.com");
    assert!(check(HITCH, &folder).contains("for example.com"));

    folder.write("hitch.conf", relocated(blocks(HITCH, "text")[0], &folder));
    let output = folder.command("convert hitch hitch.conf").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let converted: toml::Table = String::from_utf8(output.stdout).unwrap().parse().unwrap();
    let documented: toml::Table = folder.read("ringbolt.toml").parse().unwrap();
    // The task keeps a part of the second listener, which is the one for IPv6.
    for (key, value) in documented["listener"][0].as_table().unwrap() {
        assert_eq!(converted["listener"][1].get(key), Some(value), "{key}");
    }
}

#[test]
#[ignore = "needs openssl"]
fn the_commands_of_the_tcp_service_admit_only_the_client_with_a_certificate() {
    let [make_certificates, connect] = blocks(TCP_SERVICE, "sh")[..] else { panic!("the task has other commands") };
    let bash = |folder: &Folder, script: &str| {
        let mut command = folder.command_of("bash", "-ec");
        command.arg(script);
        run(command)
    };
    let folder = Folder::new();
    let (is_made, text) = bash(&folder, make_certificates);
    assert!(is_made, "{text}");

    let backend = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = relocated(blocks(TCP_SERVICE, "toml")[0], &folder)
        .replace("[::]:6380", "127.0.0.1:0")
        .replace("127.0.0.1:6379", &backend.local_addr().unwrap().to_string());
    std::thread::spawn(move || {
        for socket in backend.incoming().map(Result::unwrap) {
            let requests = BufReader::new(&socket).lines().map(Result::unwrap);
            for _ in requests.take_while(|request| request == "PING") {
                (&socket).write_all(b"+PONG\r\n").unwrap();
            }
        }
    });
    folder.write("ringbolt.toml", config);
    fs::create_dir_all(folder.path("run/ringbolt")).unwrap();
    let command = folder.command("serve --config ringbolt.toml --shards 1");
    let server = folder.launch(command);

    let connect = connect.replace("localhost:6380", &server.address().to_string());
    let (is_admitted, text) = bash(&server.folder, &connect);
    assert!(is_admitted && text.contains("+PONG"), "{text}");
    server.wait_for_log("client_name=alice");

    let (is_admitted, text) = bash(&server.folder, &connect.replace("-cert alice.crt -key alice.key", ""));
    assert!(!is_admitted && text.contains("alert certificate required") && !text.contains("+PONG"), "{text}");
    server.wait_for_log("outcome=client_certificate");
}
