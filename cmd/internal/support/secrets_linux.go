package support

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/datadir"
	"github.com/postern-project/postern/host/textfile"
	"github.com/postern-project/postern/host/unixsock"
)

const maxSecretFile = 4 << 20

var (
	// In the data directory, these hold one secret each.
	secretFiles = []string{"server/token*", "server/agent-token", "server/former-tokens/*", "server/tls-old-*/token", "agent/node-password", "agent/wireguard.key"}
	// And these hold secrets by name.
	filesWithSecrets = []string{"server/encryption-config.yaml", "credentialprovider/config.yaml"}
)

// hostSecrets returns a redactor that knows every secret that Postern is given or makes on this host.
func hostSecrets(ctx context.Context, o Options, settings []config.Setting) *redactor {
	r := newRedactor()
	system := filepath.Dir(config.DefaultFile)
	whole := append(glob(string(o.Dir), secretFiles...), filepath.Join(system, "token"))
	named := slices.Concat(glob(string(o.Dir), filesWithSecrets...), glob(system, "environment", "*.y*ml", "*.d/*"))
	if o.ConfigFile != "" {
		named = slices.Concat(named, []string{o.ConfigFile}, glob(o.ConfigFile+".d", "*"))
	}
	for _, s := range settings {
		if strings.HasSuffix(s.Key, "token-file") {
			whole = append(whole, s.Values...)
		} else if s.Key == "private-registry" || s.Key == "kubeconfig" {
			named = append(named, s.Values...)
		}
		// The process may have been given other files than this command.
		if at := strings.LastIndexByte(s.Source, ':'); at > 0 {
			named = append(named, s.Source[:at])
		}
	}
	for _, path := range whole {
		secret, _ := config.ReadTokenFile(path)
		r.add(secret)
	}
	for _, path := range slices.Compact(slices.Sorted(slices.Values(named))) {
		text, _ := textfile.Read(path, maxSecretFile)
		r.addFile(text)
	}
	words := append(os.Environ(), daemonWords(ctx, o.Dir)...)
	for i, word := range words {
		name, value, joined := strings.Cut(word, "=")
		if !joined && strings.HasPrefix(word, "-") && i+1 < len(words) {
			value = words[i+1]
		}
		if name == "-t" {
			name = "token"
		}
		r.addNamed(name, value)
	}
	return r
}

// daemonWords returns the variables and the command line of the process that answers in dir, if one does.
func daemonWords(ctx context.Context, dir datadir.Dir) []string {
	conn, err := unixsock.Dial(ctx, admin.Find(dir))
	if err != nil {
		return nil
	}
	defer conn.Close()
	raw, err := conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return nil
	}
	var peer *unix.Ucred
	if _ = raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); peer == nil || err != nil {
		return nil
	}
	process, err := procfs.NewProc(int(peer.Pid))
	if err != nil {
		return nil
	}
	variables, _ := process.Environ()
	args, _ := process.CmdLine()
	return append(variables, args...)
}

// glob takes dir literally.
func glob(dir string, patterns ...string) (paths []string) {
	for _, pattern := range patterns {
		found, _ := fs.Glob(os.DirFS(dir), pattern)
		for _, name := range found {
			paths = append(paths, filepath.Join(dir, name))
		}
	}
	return paths
}
