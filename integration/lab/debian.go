//go:build linux

package lab

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
)

// downloadScript keeps apt's state in the working directory, so the machine stays as it was.
const downloadScript = `
mkdir -p apt/lists/partial apt/archives/partial
apt="apt-get -qq -o Dir::State::lists=$PWD/apt/lists -o Dir::Cache=$PWD/apt -o Debug::NoLocking=true -o APT::Sandbox::User=root -o Acquire::Retries=3"
$apt update
$apt download "$1"
dpkg-deb --extract ./*.deb .
rm -r apt ./*.deb`

// Debian needs one program, in /usr/bin, of a Debian package that needs no other.
// The package is unpacked in the cache. Without apt-get, the program must be installed.
func Debian(pkg, program string) *Need {
	return &Need{name: "Debian's " + pkg, optional: true, prepare: func(string) (string, error) {
		if _, err := exec.LookPath("apt-get"); err != nil {
			return exec.LookPath(program)
		}
		dir, err := Cached("debian-"+pkg, func(dir string) error {
			cmd := exec.Command("sh", "-e", "-s", pkg)
			cmd.Dir, cmd.Stdin = dir, strings.NewReader(downloadScript)
			return runTool(cmd)
		})
		return filepath.Join(dir, "usr", "bin", program), err
	}}
}

// DebianTree needs a directory in which some packages are unpacked, with those of their dependencies that the machine lacks.
func DebianTree(packages ...string) *Need {
	return NewNeed("Debian's "+strings.Join(packages, ", "), func(string) (string, error) {
		return Cached("debian-"+digest(fmt.Sprint(packages)), func(dir string) error {
			cmd := exec.Command("sh", append([]string{"-e", "-s"}, packages...)...)
			cmd.Dir, cmd.Stdin = dir, strings.NewReader(unpackScript)
			return runTool(cmd)
		})
	})
}
