//! The host's network configuration applies to services. Each test makes the same assertions about
//! one service on the kernel's sockets and on usnet, unless it is about usnetd's own behaviour.

mod configurations;
mod nics;
mod routers;
mod shaping;
mod site;
mod sysctls;
mod virtual_addresses;

use usnet_tests::harness::Suite;
use usnet_tests::privileged;
use usnet_tests::rig::{Setup, in_guest};

use crate::setups::{backends, with_workers};

pub(crate) fn add_to(suite: &mut Suite) {
    let in_guests = configurations::IN_GUEST.iter().filter(|_| in_guest());
    for case in configurations::ON_ANY_KERNEL.iter().chain(in_guests) {
        let others = backends().into_iter().skip(1).chain(with_workers().take(1));
        let setups = others.filter(|_| case.depends_on_backend);
        for setup in [Setup::PACKET].into_iter().chain(setups) {
            let name = format!("host_network::configurations::{}::{setup}", case.name);
            suite.add_privileged(name, move || case.check(setup));
        }
    }
    use self as host_network;
    privileged!(suite, for backends() =>
        host_network::virtual_addresses::a_balancers_address_stays_with_the_balancer,
        host_network::nics::a_bridges_port_is_refused_and_the_bridge_is_named,
    );
    privileged!(suite, for [Setup::PACKET, Setup::XDP, Setup::MACVTAP] =>
        host_network::shaping::the_qdisc_gets_all_traffic_with_the_kernels_marks_and_priorities,
    );
    privileged!(suite, for [Setup::PACKET, Setup::MACVTAP] =>
        host_network::shaping::the_kernels_tcp_crosses_a_tunnel_in_large_segments,
    );
    privileged!(
        suite,
        host_network::virtual_addresses::a_host_falls_silent_when_its_floating_address_leaves,
        host_network::routers::a_port_rule_by_a_link_that_is_not_held_is_logged,
        host_network::routers::the_second_router_is_used_when_the_first_dies,
        host_network::routers::a_routers_advertised_mtu_applies,
        host_network::routers::a_changed_permanent_neighbour_is_followed,
        host_network::routers::an_open_connection_follows_a_new_rule,
        host_network::routers::a_dead_neighbour_is_reported_as_unreachable,
        host_network::routers::a_large_routing_table_costs_a_service_no_memory,
        host_network::sysctls::keep_alive_has_the_hosts_times,
        host_network::sysctls::somaxconn_and_tcp_rmem_limit_what_a_listener_takes,
        host_network::sysctls::rp_filter_drops_what_it_would_for_the_kernel,
        host_network::nics::merging_is_off_below_the_interface_until_the_stop,
        host_network::nics::xdp_stays_attached_across_a_restart,
        host_network::nics::what_services_cannot_follow_is_logged_and_doctor_says_it,
    );
    if in_guest() {
        privileged!(
            suite,
            host_network::virtual_addresses::a_container_on_a_sibling_ipvlan_is_served_and_called,
            host_network::nics::a_bonds_member_is_refused_and_the_bond_is_named,
            host_network::nics::a_vrf_and_an_encapsulating_route_are_reported,
            host_network::shaping::the_kernels_esp_passes_and_netem_delays_it,
        );
    }
}
