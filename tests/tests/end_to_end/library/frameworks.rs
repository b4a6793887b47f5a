//! Real frameworks on the library, against real clients.

use std::fs;
use std::process::Command;

use usnet_tests::pattern::pattern;
use usnet_tests::rig::{CLIENT, Host, Process, SERVER, Setup, Testbed, number_after};

use crate::support::{at, curl};

/// Runs `test` with a daemon, and asserts that the server's kernel handled no TCP segment.
pub(super) fn without_kernel_tcp(test: impl FnOnce(&Testbed)) {
    let bed = Testbed::new(Setup::PACKET);
    let _daemon = bed.daemon();
    test(&bed);
    assert_eq!(
        [bed.server.tcp_segments(), bed.server.counter("TcpOutSegs")],
        [0, 0]
    );
}

fn serve(bed: &Testbed, program: &str, arguments: &str) -> Process {
    let mut server = bed.start(program, arguments);
    server.wait_for_text("listening");
    server
}

fn python(host: &Host, script: &str, arguments: &[&str]) -> Process {
    let script = format!("{}/clients/{script}", env!("CARGO_MANIFEST_DIR"));
    host.spawn(Command::new("/usr/bin/python3").arg(script).args(arguments))
}

fn assert_serves_many(bed: &Testbed) {
    let report = bed
        .client
        .run(&format!("ab -q -n 500 -c 8 http://{}/", SERVER[0]));
    let counts =
        ["Complete requests:", "Failed requests:"].map(|label| number_after::<u32>(label, &report));
    assert_eq!(counts, [500, 0]);
}

pub(crate) fn axum_knows_the_peer_and_echoes_on_a_websocket() {
    without_kernel_tcp(|bed| {
        let _server = serve(bed, "examples/websocket", "[::]:80");
        for (server, client) in SERVER.map(|it| at(it, 80)).into_iter().zip(CLIENT) {
            assert_eq!(
                curl(bed, &format!("http://{server}/")),
                format!("Hello, {client}, from axum.\n")
            );
            let report = python(
                &bed.client,
                "websocket.py",
                &[&format!("ws://{server}/echo")],
            )
            .success();
            assert_eq!(report, "echoed, and closed with 1000\n");
        }
        assert_serves_many(bed);
    });
}

pub(crate) fn actix_web_knows_the_peer_and_echoes_a_body() {
    without_kernel_tcp(|bed| {
        let _server = serve(bed, "examples/actix", "[::]:80");
        let (body, file) = (
            "0123456789".repeat(20_000),
            bed.directory.path().join("body"),
        );
        fs::write(&file, &body).unwrap();
        for (server, client) in SERVER.map(|it| at(it, 80)).into_iter().zip(CLIENT) {
            assert_eq!(
                curl(bed, &format!("http://{server}/ http://{server}/")),
                format!("Hello, {client}, from actix-web.\n").repeat(2)
            );
            let post = format!("--data-binary @{} http://{server}/echo", file.display());
            assert!(curl(bed, &post) == body);
        }
        assert_serves_many(bed);
    });
}

pub(crate) fn rustls_serves_http_2_and_http_1() {
    without_kernel_tcp(|bed| {
        let [certificate, key, sent, back] = ["certificate", "key", "sent", "back"]
            .map(|name| bed.directory.path().join(name).display().to_string());
        let names = format!(
            "-subj /CN=test -addext subjectAltName=IP:{},IP:{}",
            SERVER[0], SERVER[1]
        );
        bed.client.run(&format!(
            "openssl req -x509 -newkey ed25519 -nodes {names} -keyout {key} -out {certificate}"
        ));
        fs::write(&sent, pattern(3_000_000)).unwrap();
        let _server = serve(
            bed,
            "examples/https",
            &format!("[::]:443 {certificate} {key}"),
        );
        for (server, version) in SERVER
            .into_iter()
            .flat_map(|it| [(at(it, 443), "2"), (at(it, 443), "1.1")])
        {
            let transfer = format!(
                "--http{version} --header Expect: --data-binary @{sent} --output {back} https://{server}/"
            );
            assert_eq!(
                curl(
                    bed,
                    &format!("--cacert {certificate} --write-out %{{http_version}} {transfer}")
                ),
                version
            );
            assert!(fs::read(&back).unwrap() == pattern(3_000_000));
        }
    });
}

pub(crate) fn tonic_serves_and_calls_grpc() {
    without_kernel_tcp(|bed| {
        let ours = serve(bed, "examples/grpc", "serve [::]:50051");
        let mut theirs = python(&bed.client, "health.py", &["serve", "[::]:50051"]);
        theirs.wait_for_text("listening");
        for (server, client) in SERVER.into_iter().zip(CLIENT) {
            let report = python(
                &bed.client,
                "health.py",
                &["check", &at(server, 50051).to_string()],
            )
            .success();
            assert_eq!(report, "checked and watched\n");
            assert!(ours.stdout().ends_with(&format!("asked by {client}\n")));
            let status = bed
                .start(
                    "examples/grpc",
                    &format!("check http://{}", at(client, 50051)),
                )
                .success();
            assert_eq!(status, "SERVING\n");
        }
    });
}

pub(crate) fn hypers_client_fetches() {
    without_kernel_tcp(|bed| {
        let text = "all work and no play\n".repeat(100_000);
        fs::write(bed.directory.path().join("text"), &text).unwrap();
        let directory = bed.directory.path().display();
        let mut web = bed.client.start(&format!(
            "/usr/bin/python3 -u -m http.server --bind :: --directory {directory} 80"
        ));
        web.wait_for_text("Serving HTTP");
        let urls = format!("http://{}/text http://[{}]/text", CLIENT[0], CLIENT[1]);
        assert!(bed.start("examples/fetch", &urls).success() == text.repeat(2));
        let refusal = bed
            .start("examples/fetch", &format!("https://{}:80/", CLIENT[0]))
            .failure();
        assert!(refusal.contains("the scheme is not http"), "{refusal}");
    });
}

pub(crate) fn tiny_http_and_rouille_serve_with_only_the_imports_swapped() {
    for program in ["tiny_http", "rouille"] {
        without_kernel_tcp(|bed| {
            let _server = serve(bed, &format!("outside/{program}"), "[::]:80");
            for (server, client) in SERVER.map(|it| at(it, 80)).into_iter().zip(CLIENT) {
                let twice = curl(
                    bed,
                    &format!("--data body http://{server}/ http://{server}/"),
                );
                assert_eq!(
                    twice,
                    format!("{program} has body from {client}\n").repeat(2)
                );
            }
            assert_serves_many(bed);
        });
    }
}

pub(crate) fn projects_outside_the_checkout_serve() {
    // One of the counted threads only waits for signals. The routing thread comes with the background thread.
    for (program, threads) in [("from_git", 4), ("from_package", 4), ("single", 2)] {
        without_kernel_tcp(|bed| {
            let server = serve(bed, &format!("outside/{program}"), "[::]:80");
            assert_eq!(curl(bed, &format!("http://{}/", SERVER[0])), "served\n");
            assert_serves_many(bed);
            assert_eq!(
                fs::read_dir(format!("/proc/{}/task", server.id()))
                    .unwrap()
                    .count(),
                threads
            );
        });
    }
}

pub(crate) fn the_feature_host_changes_only_the_default_and_says_so() {
    let bed = Testbed::new(Setup::PACKET);
    let server = serve(&bed, "outside/host", "[::]:80");
    assert_eq!(curl(&bed, &format!("http://{}/", SERVER[0])), "served\n");
    assert!(
        server.stderr().contains("using kernel sockets"),
        "{}",
        server.stderr()
    );
    let refusal = bed
        .server
        .spawn(
            bed.command("outside/host", "[::]:81")
                .env("USNET_SOCKETS", "usnetd"),
        )
        .failure();
    assert!(refusal.contains("cannot reach usnetd"), "{refusal}");
}
