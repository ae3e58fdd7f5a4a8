//go:build linux

package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/encryption"
	"github.com/postern-project/postern/host/plaintext"
)

func init() { register(secretsEncryptCommand) }

func secretsEncryptCommand() *cobra.Command {
	const older = "Older snapshots and etcd's write-ahead log still hold the Secrets as they were. Save a new snapshot, and delete the older ones."
	status := addOutputFlag(&cobra.Command{
		Use:     "status",
		Short:   "Show the keys, and how many Secrets are stored under each",
		Example: "  postern secrets-encrypt status -o json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			status, err := callServer[encryption.Status](cmd, encryption.StatusPath, struct{}{})
			if err != nil {
				return err
			}
			return printAs(cmd, status, printEncryption)
		},
	})
	cmd := addClientFlags(&cobra.Command{
		Use:     "secrets-encrypt",
		Short:   "Encrypt Secrets in etcd and its snapshots, and rotate the key",
		Example: "  postern secrets-encrypt enable\n  postern secrets-encrypt status",
	}, status,
		encryptionChange(encryption.Enable, "Encrypt every Secret, from now on too", older),
		encryptionChange(encryption.RotateKeys, "Encrypt every Secret under a new key, and drop the old one", older),
		encryptionChange(encryption.Disable, "Store every Secret in the clear, and drop the keys", ""))
	for _, step := range []string{"prepare", "rotate", "reencrypt"} {
		cmd.AddCommand(&cobra.Command{
			Use: step, Short: "A step of k3s's, which rotate-keys replaces", Example: "  postern secrets-encrypt rotate-keys", Hidden: true, DisableFlagParsing: true,
			RunE: func(*cobra.Command, []string) error {
				return errors.New("one command does k3s's prepare, rotate and reencrypt, with no restart: postern secrets-encrypt rotate-keys")
			},
		})
	}
	return cmd
}

func encryptionChange(action encryption.Action, short, afterwards string) *cobra.Command {
	return &cobra.Command{
		Use:   string(action),
		Short: short,
		Long: short + `. Run it on one server, with all of them up; none restarts.
It takes a minute or two, since API servers look for new keys once a minute. If it is cut short, run it again.`,
		Example: "  postern secrets-encrypt " + string(action),
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return runSteps(cmd, encryption.ChangePath, action, afterwards)
		},
	}
}

// runSteps prints each step of a change to every server, and then afterwards.
func runSteps[In any](cmd *cobra.Command, path string, in In, afterwards string) error {
	client, err := adminClient(cmd)
	if err != nil {
		return err
	}
	err = admin.Watch(cmd.Context(), client, path, in, func(step bootstrap.Progress) error {
		_, err := fmt.Fprintln(cmd.OutOrStdout(), plaintext.Line(step.Message, 4096))
		return err
	})
	if err == nil && cmd.Context().Err() != nil {
		err = errors.New("interrupted; run the command again to finish")
	}
	if err == nil && afterwards != "" {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), afterwards)
	}
	return err
}

// printEncryption begins with the lines that scripts for k3s wait for.
func printEncryption(w io.Writer, s encryption.Status) error {
	state := map[bool]string{true: "Enabled", false: "Disabled"}[s.Enabled]
	lines := []string{
		"Encryption Status: " + state,
		"Current Rotation Stage: " + s.Stage,
		"Server Encryption Hashes: " + cmp.Or(strings.ReplaceAll(s.HashError, "\n", "; "), "All hashes match"),
		"",
	}
	for _, key := range s.Keys {
		role := map[bool]string{true: "active", false: "reads only"}[key.Name == s.ActiveKey]
		lines = append(lines, fmt.Sprintf("Secrets under %s (%s, %s): %d", key.Name, key.Provider, role, key.Secrets))
	}
	lines = append(lines, fmt.Sprint("Secrets in the clear: ", s.InTheClear))
	if s.UnderOtherKeys > 0 {
		lines = append(lines, fmt.Sprint("Secrets under keys that Postern does not hold: ", s.UnderOtherKeys))
	}
	if s.Unfinished != "" {
		lines = append(lines, "", "Unless it is running now, finish the change with: postern secrets-encrypt "+string(s.Unfinished))
	}
	for i, line := range lines {
		lines[i] = plaintext.Line(line, 4096)
	}
	_, err := fmt.Fprintln(w, strings.Join(lines, "\n"))
	return err
}
