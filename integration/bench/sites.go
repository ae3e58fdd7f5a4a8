//go:build linux

package main

import (
	"fmt"
	"net"
	"time"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

const balancerIdleLimit = 20 * time.Second

// fleet is one central host, and sites that each hold one contender's tunnel to it.
type fleet struct {
	*lab.Lab
	center, balancer *lab.Host
	server           *lab.Server
	peers            peers
	sites            []*site
}

type site struct {
	*lab.Host
	traffic.Route
	center *lab.Host
	number int
}

func newFleet(t lab.T) *fleet {
	f := &fleet{Lab: lab.New(t)}
	f.center, f.balancer = f.Host(t, "center"), f.Host(t, "balancer")
	f.server = startServer(t, f.center, "--tls-san="+f.balancer.IP.String())
	f.peers = newPeers(t, f.center, f.balancer)
	return f
}

func (f *fleet) powerOff() {
	for _, s := range f.sites {
		s.PowerOff()
	}
	f.balancer.PowerOff()
	f.center.PowerOff()
}

// outside is the site's nth address as the center sees it.
func (s *site) outside(n int) string { return fmt.Sprintf("192.0.2.%d", 100+50*n+s.number) }

func (f *fleet) addSite(t lab.T, who int, trial badLink) *site {
	s := &site{center: f.center, number: len(f.sites)}
	s.Host, f.sites = f.Host(t, fmt.Sprint("site", s.number)), append(f.sites, s)
	s.TranslateTo(t, s.outside(0))
	s.Shape(t, trial.link)
	if trial.cubic {
		s.UseCongestionControl(t, "cubic", f.center)
	}
	entry, port := f.center, uint16(9000+10*s.number)
	if who == postern {
		port = 6443
	}
	if trial.balanced {
		entry = f.balancer
		f.center.CutOff(t, s.Host)
		f.balance(t, port)
	}
	if s.Target = s.Address(7000); who == postern {
		f.server.StandInNode(t, s.Host)
		s.Socket, s.Target = f.server.EgressSocket(), net.JoinHostPort(f.server.CreatePod(t, s.Host, s.Name).Status.PodIP, "7000")
		s.StartAgent(t, f.server, "--disable-kubelet", "--debug=false", "--server=https://"+entry.Address(port))
	} else {
		s.Socket, _ = f.peers.start(t, who, s.Host, entry, port)
	}
	go traffic.Serve(s.Listen(t, s.Target))
	return s
}

// balance passes a port on to the center, and cuts what has carried no data for balancerIdleLimit.
func (f *fleet) balance(t lab.T, port uint16) {
	go lab.Relay(f.balancer.Listen(t, f.balancer.Address(port)), func() (net.Conn, error) {
		c, err := f.balancer.DialContext(t.Context(), "tcp", f.center.Address(port))
		if err != nil {
			return nil, err
		}
		return idleConn{c, time.AfterFunc(balancerIdleLimit, func() { _ = c.Close() })}, nil
	})
}

type idleConn struct {
	net.Conn
	cut *time.Timer
}

func (c idleConn) Read(p []byte) (int, error) {
	defer c.cut.Reset(balancerIdleLimit)
	return c.Conn.Read(p)
}

func (c idleConn) Write(p []byte) (int, error) {
	defer c.cut.Reset(balancerIdleLimit)
	return c.Conn.Write(p)
}
