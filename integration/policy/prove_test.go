//go:build linux

package policy

import (
	"testing"

	"github.com/postern-project/postern/integration/lab"
	"github.com/postern-project/postern/integration/traffic"
)

// It needs a server that has seen no other request.
func suggestedSettingsAdmitWhatWasSeen(t *testing.T, c *cluster) {
	h, module := c.Host, modulePath(t, "allow-list")
	hub := c.lab.Hub
	c.lab.Resolve(t, "hook.example.com", hub.IP)
	for _, port := range []uint16{443, 444} {
		go traffic.Serve(hub.Listen(t, hub.Address(port)))
	}
	seen := []traffic.Route{c.route(openPort), c.to("hook.example.com:443"), c.to(hub.Address(444))}
	for _, route := range seen {
		must(t, route.Try())
	}
	nothing := h.WriteFile(t, "nothing.yaml", "rules: []")
	contains(t, squeeze(h.Postern(t, "policy", "replay", module, "--settings", nothing).OK(t)),
		"pod default/web 2", "tunnel edge deny allow-list no rule allows pod default/web on port 9000", "4 of 4 distinct requests would change")
	suggested := h.WriteFile(t, "suggested.yaml", h.Postern(t, "policy", "suggest").OK(t))
	contains(t, h.Postern(t, "policy", "replay", module, "--settings", suggested).OK(t), "0 of 4 distinct requests would change")

	h.Postern(t, "policy", "install", module, "--settings", suggested).OK(t)
	for _, route := range seen {
		must(t, route.Try())
	}
	for _, route := range []traffic.Route{c.route(guardedPort), c.to(hub.Address(443)), c.to("hook.example.com:445")} {
		must(t, refused(route, "403", "no rule allows"))
	}
	h.Postern(t, "policy", "rm", "allow-list", "--purge").OK(t)
}

func TestConfigCheckLoadsTheModules(t *testing.T) {
	t.Parallel()
	h := lab.New(t).Host(t, "laptop")
	check := func(text string) lab.Result {
		return h.Postern(t, "config", "check", h.WriteFile(t, "config.yaml", "plugins-dir: "+h.Dir+"\n"+text))
	}
	h.WriteFile(t, "guard.wasm", guardOf("fine", 0))
	contains(t, check("policies: {other: {}}").Output(), "policy other is not checked", "is valid")
	check("policies: {guard: {settings: {a: 1}}}").Fails(t, "policy guard: it refuses its settings")
	check("policies: {guard: {source: 'oci://localhost:1/guard'}}").Fails(t, "policy guard: it cannot be fetched")
	check("policies: {guard: {source: guard.wasm}}").Fails(t, "config.yaml:2", "is not a reference")
	check("policy-keys: [absent.pub]").Fails(t, "policy-keys", "absent.pub")
	h.WriteFile(t, "broken.wasm", "<html>")
	check("").Fails(t, "policy broken: it is not a WASM module")
}
