//! The examples for database clients, against the real servers on the other host.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;
use usnet_tests::rig::{CLIENT, SERVER};

use super::frameworks::without_kernel_tcp;
use crate::support::at;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

/// One of the PostgreSQL server's programs, which Debian keeps in a directory for each version.
fn postgres_command(name: &str) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
    let paths = versions.map(|version| version.unwrap().path().join("bin").join(name));
    let path = paths.filter(|path| path.exists()).max();
    let mut command = Command::new(path.unwrap_or(name.into()));
    command
        .uid(NOBODY)
        .gid(NOBODY)
        .env("LC_ALL", "C")
        .current_dir("/");
    command
}

pub(crate) fn tokio_postgres_queries_postgresql() {
    without_kernel_tcp(|bed| {
        let data = bed.directory.path().join("data");
        fs::create_dir(&data).unwrap();
        chown(&data, Some(NOBODY), Some(NOBODY)).unwrap();
        let mut initdb = postgres_command("initdb");
        initdb.args(["--no-sync", "--username=postgres"]).arg(&data);
        bed.client.spawn(&mut initdb).success();
        fs::write(data.join("pg_hba.conf"), "host all all samenet trust\n").unwrap();
        let mut postgres = postgres_command("postgres");
        postgres.args(["-F", "-h", "*", "-k", "", "-D"]).arg(&data);
        let mut server = bed.client.spawn(&mut postgres);
        server.wait_for_text("ready to accept connections");

        let query = "SELECT host(inet_client_addr()) || ' ' || n FROM generate_series(1, 20000) n";
        for (ours, theirs) in SERVER.into_iter().zip(CLIENT) {
            let mut client = bed.command("examples/postgres", &at(theirs, 5432).to_string());
            let rows = bed
                .server
                .spawn(client.args(["user=postgres", query]))
                .success();
            assert!(rows == String::from_iter((1..=20_000).map(|n| format!("{ours} {n}\n"))));
        }
        // A kill would leave its shared memory behind.
        assert!(server.stop(Signal::SIGINT).success());
    });
}

pub(crate) fn redis_stores_and_fetches_a_value() {
    without_kernel_tcp(|bed| {
        // The package redis-server adds only a system service, and a link of that name to this program.
        let mut redis = Command::new("redis-check-rdb");
        redis.arg0("redis-server").current_dir(&bed.directory);
        let mut server = bed
            .client
            .spawn(redis.args(["--protected-mode", "no", "--save", ""]));
        server.wait_for_text("Ready to accept connections");

        let ask = |address, command: &str| {
            let arguments = format!("{} {command}", at(address, 6379));
            bed.start("examples/redis", &arguments).success()
        };
        let value = "0123456789".repeat(10_000);
        assert_eq!(ask(CLIENT[0], &format!("SET key {value}")), "OK\n");
        assert!(ask(CLIENT[1], "GET key") == value + "\n");
    });
}
