package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"

	"github.com/spf13/cobra"

	"github.com/postern-project/postern/host/plaintext"
)

const maxCellSize = 1024

type outputFormat string

const (
	formatTable outputFormat = "table"
	formatJSON  outputFormat = "json"
)

func (f *outputFormat) String() string { return string(*f) }

func (f *outputFormat) Type() string { return "format" }

func (f *outputFormat) Set(text string) error {
	if *f = outputFormat(text); *f != formatTable && *f != formatJSON {
		return errors.New("use table or json")
	}
	return nil
}

func addOutputFlag(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().VarP(new(formatTable), "output", "o", "Print a table or json")
	// This fails only for a flag that does not exist.
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{string(formatTable), string(formatJSON)}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func wantsJSON(cmd *cobra.Command) bool {
	flag := cmd.Flags().Lookup("output")
	return flag != nil && flag.Value.String() == string(formatJSON)
}

func warn(cmd *cobra.Command, text string) {
	cmd.PrintErrln("Warning:", plaintext.Line(text, maxCellSize))
}

// printAs prints value with -o json, and otherwise has text write it.
func printAs[T any](cmd *cobra.Command, value T, text func(io.Writer, T) error) error {
	if wantsJSON(cmd) {
		return printJSON(cmd.OutOrStdout(), value)
	}
	return text(cmd.OutOrStdout(), value)
}

// printList prints value with -o json, and otherwise the rows as a table.
func printList[T any](cmd *cobra.Command, value T, header []string, rows [][]string) error {
	return printAs(cmd, value, func(w io.Writer, _ T) error { return printTable(w, header, rows) })
}

// printJSON prints a nil slice as [], so that scripts need no special case.
func printJSON[T any](w io.Writer, value T) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	if v := reflect.ValueOf(value); v.Kind() == reflect.Slice && v.IsNil() {
		text.WriteString("[]\n")
	} else if err := encoder.Encode(value); err != nil {
		return err
	}
	_, err := w.Write(escapeUnprintable(text.String()))
	return err
}

// escapeUnprintable escapes the controls and direction marks that JSON allows
// in a string, but a terminal would act on.
func escapeUnprintable(encoded string) []byte {
	out := make([]byte, 0, len(encoded))
	for _, r := range encoded {
		if r == '\n' || unicode.IsPrint(r) {
			out = append(out, string(r)...)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	return out
}

// printTable prints an empty cell as a dash, so that columns can be counted. A nil header is left out.
func printTable(w io.Writer, header []string, rows [][]string) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if header != nil {
		rows = append([][]string{header}, rows...)
	}
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = cmp.Or(plaintext.Line(cell, maxCellSize), "-")
		}
		if _, err := fmt.Fprintln(table, strings.Join(cells, "\t")); err != nil {
			return err
		}
	}
	return table.Flush()
}
