//go:build linux

package policy

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postern-project/postern/integration/lab"
)

const registryAddress = "localhost:5000"

var (
	registryProgram = lab.Debian("docker-registry", "docker-registry")
	cosignProgram   = lab.Conda("cosign=3.0", "cosign")
)

// startRegistry runs one on the server's loopback, until the test ends.
func (c *cluster) startRegistry(t *testing.T) *lab.Process {
	settings := c.Host.WriteFile(t, "registry.yaml", `{version: 0.1, storage: {inmemory: {}}, http: {addr: "127.0.0.1:5000"}}`)
	registry := c.Host.Start(t, registryProgram.Path(t), "serve", settings)
	t.Cleanup(func() { registry.Stop(t) })
	registry.WaitLog(t, "listening on")
	return registry
}

func (c *cluster) cosign(t *testing.T, args ...string) {
	t.Helper()
	if strings.HasPrefix(args[0], "sign") {
		args = append(args, "--yes", "--use-signing-config=false", "--tlog-upload=false")
	}
	c.Host.Run(t, append([]string{"env", "HOME=" + c.Host.Dir, "COSIGN_PASSWORD=", cosignProgram.Path(t)}, args...)...).OK(t)
}

func onlySignedModulesLoad(t *testing.T, c *cluster) {
	registry, h := c.startRegistry(t), c.Host
	c.cosign(t, "generate-key-pair", "--output-key-prefix=ours")
	c.cosign(t, "generate-key-pair", "--output-key-prefix=theirs")
	keys := "policy-keys: [" + filepath.Join(h.Dir, "ours.pub") + "]\n"
	c.configure(t, keys)
	file := func(reason string) string { return h.WriteFile(t, reason+".wasm", guardOf(reason, 0)) }
	push := func(reason string) string {
		return strings.TrimSpace(h.Postern(t, "policy", "push", file(reason), "oci://"+registryAddress+"/guard:"+reason).OK(t))
	}
	sign := func(reference string, args ...string) {
		c.cosign(t, append([]string{"sign", strings.TrimPrefix(reference, "oci://")}, args...)...)
	}
	install := func(args ...string) lab.Result {
		return h.Postern(t, append([]string{"policy", "install", "--name=guard"}, args...)...)
	}
	decides := func(reason string) {
		t.Helper()
		lab.Eventually(t, reason+" to decide", func() error { return refused(c.route(guardedPort), "403", reason) })
	}

	t.Log("From a registry, in both of cosign's formats.")
	bundled, tagged := push("bundled"), push("tagged")
	install(bundled).Fails(t, "nothing has changed", "it is not signed")
	sign(bundled, "--key=theirs.key")
	install(bundled).Fails(t, "not signed with a key in policy-keys")
	must(t, c.route(guardedPort).Try())
	sign(bundled, "--key=ours.key")
	install(bundled).OK(t)
	decides("bundled")
	sign(tagged, "--key=ours.key", "--new-bundle-format=false")
	install("oci://" + registryAddress + "/guard:tagged").OK(t)
	decides("tagged")
	install("oci://"+registryAddress+"/guard:absent").Fails(t, "not found")

	t.Log("From a file, with each kind of signature.")
	blob := file("blob")
	install(blob).Fails(t, "it is not signed", "sign-blob")
	c.cosign(t, "sign-blob", blob, "--key=ours.key", "--bundle="+blob+".sigstore.json")
	install(blob).OK(t)
	decides("blob")
	install(file("swapped"), "--signature", blob+".sigstore.json").Fails(t, "has changed since it was signed")
	old := file("old")
	c.cosign(t, "sign-blob", old, "--key=ours.key", "--new-bundle-format=false", "--bundle=old.json", "--output-signature=old.txt")
	install(old, "--signature=old.json").OK(t)
	install(old, "--signature=old.txt").OK(t)
	decides("old")
	h.Postern(t, "policy", "rm", "guard", "--purge").OK(t)

	t.Log("In the plugins directory.")
	c.copyIn(t, "guard", read(t, blob))
	awaitOutput(t, h, "it is not signed", true, "policy", "ls")
	must(t, c.route(guardedPort).Try())
	h.Postern(t, "config", "check").Fails(t, "policy guard: it is not signed")
	must(t, os.WriteFile(c.file("guard.wasm.sigstore.json"), read(t, blob+".sigstore.json"), 0o644))
	decides("blob")

	t.Log("As a source, which a start does not need the registry for.")
	c.configure(t, keys+"policies:\n  guard:\n    source: "+bundled+"\n")
	decides("bundled")
	registry.Stop(t)
	install(tagged).Fails(t, "cannot be fetched", "connection refused")
	contains(t, squeeze(h.Postern(t, "config", "check").OK(t)), "timeout 100ms source")
	c.Restart(t)
	c.WaitReady(t)
	must(t, refused(c.route(guardedPort), "403", "bundled"))
}
