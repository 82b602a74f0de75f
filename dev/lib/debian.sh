# shellcheck shell=bash
# Takes programs from Debian's archive. Installing them would take root, and start servers as system services.

ARCHIVE=

# open_archive WHAT_FOR: fetches the lists of packages, once, into a folder that goes when the script ends.
open_archive() {
    say "Fetching Debian's $1"
    [[ -z $ARCHIVE ]] || return 0
    [[ -d $VENV/bin ]] || die "there is no .venv; run \`bash dev/setup.sh\`"
    command -v apt-get >/dev/null || die "there is no apt to fetch $1 with; install that, and put it on PATH"
    ARCHIVE=$(mktemp -d)
    trap 'rm -rf "$ARCHIVE"' EXIT
    mkdir -p "$ARCHIVE/lists/partial"
    private_apt -qq update || die "apt could not fetch its lists; put $1 on PATH"
}

private_apt() {
    apt-get -o "Dir::State::Lists=$ARCHIVE/lists" -o "Dir::Cache=$ARCHIVE" -o "APT::Sandbox::User=$(id -un)" "$@"
}

with_missing_dependencies() {
    private_apt --simulate --no-install-recommends install "$@" | awk '$1 == "Inst" { print $2 }'
}

# unpack FOLDER PACKAGE...
unpack() {
    local folder=$1 package
    shift
    (cd "$ARCHIVE" && private_apt -qq download "$@") || die "apt could not fetch $*"
    for package in "$ARCHIVE"/*.deb; do
        dpkg-deb --extract "$package" "$folder"
        rm "$package"
    done
}

# install_programs PACKAGE PROGRAM [PACKAGE PROGRAM]...: for those that are one file each.
install_programs() {
    while (($#)); do
        open_archive "$1"
        unpack "$ARCHIVE/$1" "$1"
        find "$ARCHIVE/$1"/usr/*bin -type f -name "$2" -exec mv {} "$VENV/bin" \;
        shift 2
    done
}
