dnl What the checks of all dependencies share: options, flags and the closing table.

dnl TUTTI_ROW(PART, VERDICT) adds a line to the table.
AC_DEFUN([TUTTI_ROW], [tutti_table="$tutti_table
$(printf '  %-26s %s' "$1" "$2")"])

AC_DEFUN([TUTTI_TABLE], [
printf '\n%s, to be installed in %s\n%s\n\n' "$PACKAGE_STRING" "$prefix" "$tutti_table"
])

dnl TUTTI_OPTIONAL(name, PART, CHECK) offers --with-name and defines the conditional HAVE_NAME, and
dnl the macro of that name. CHECK sets tutti_missing to the reason where the part cannot be built.
AC_DEFUN([TUTTI_OPTIONAL], [
AC_ARG_WITH([$1], [AS_HELP_STRING([--with-$1], [require, or with --without omit: $2])])
tutti_missing=
AS_IF([test "$with_$1" = no], [tutti_missing="switched off by --without-$1"], [$3])
AS_IF([test -z "$tutti_missing"],
      [AC_DEFINE(m4_toupper([HAVE_$1]), [1])
       tutti_with="$tutti_with${tutti_with:+ }$1"
       TUTTI_ROW([$2], [yes])],
      [test "${with_$1:-no}" != no],
      [AC_MSG_ERROR([--with-$1 was given, but $tutti_missing])],
      [TUTTI_ROW([$2], [no: $tutti_missing])])
AM_CONDITIONAL(m4_toupper([HAVE_$1]), [test -z "$tutti_missing"])
])

dnl TUTTI_PACKAGE(name, MODULES, DEBIAN-PACKAGE) is a CHECK that sets NAME_CFLAGS and NAME_LIBS.
dnl --with-name=DIR looks under DIR first. The headers count as the system's, free of our warnings.
AC_DEFUN([TUTTI_PACKAGE], [
AS_CASE([$with_$1], [/*], [export PKG_CONFIG_PATH="$with_$1/lib/pkgconfig:$PKG_CONFIG_PATH"])
PKG_CHECK_MODULES(m4_toupper([$1]), [$2],
                  [m4_toupper([$1])_CFLAGS=$(echo " $m4_toupper([$1])_CFLAGS" | sed 's/ -I/ -isystem /g')],
                  [tutti_missing="pkg-config finds no $2 (Debian: $3)"])
])

AC_DEFUN([TUTTI_FLAGS], [
AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [stop at a compiler's warning])])
AS_IF([test "$enable_werror" = yes], [AC_SUBST([WERROR], [-Werror])])

AC_ARG_ENABLE([sanitizer],
              [AS_HELP_STRING([--enable-sanitizer=LIST], [address,undefined or thread])])
AS_CASE([${enable_sanitizer:-no}],
        [no], [AC_SUBST([NO_UNDEFINED], [-Wl,-z,defs])], dnl Clang leaves a sanitizer's calls open.
        [yes], [AC_MSG_ERROR([--enable-sanitizer takes a list, such as address,undefined])],
        [AC_SUBST([SANITIZE],
                  ["-fsanitize=$enable_sanitizer -fno-sanitize-recover=all -fno-omit-frame-pointer"])
         TUTTI_ROW([sanitizers], [$enable_sanitizer])])
])

dnl Installed files find each other by relative paths, so that the tree can be moved.
AC_DEFUN([TUTTI_LAYOUT], [
tutti_path() (
    test "$prefix" = NONE && prefix=$ac_default_prefix
    test "$exec_prefix" = NONE && exec_prefix=$prefix
    eval "eval realpath -ms --relative-to=\\\"$[]1\\\" \\\"$[]2\\\""
)
AC_SUBST([BIN_TO_LIB], [$(tutti_path "$bindir" "$libdir")])
AC_SUBST([LIB_TO_INCLUDE], [$(tutti_path "$libdir" "$includedir")])
AC_SUBST([LIB_TO_PREFIX], [$(tutti_path "$libdir" '$prefix')])
AC_DEFINE_UNQUOTED([TUTTI_BIN_TO_LIB], ["$BIN_TO_LIB"])
AC_DEFINE_UNQUOTED([TUTTI_LIB_TO_DATA], ["$(tutti_path "$libdir" "$datadir")"])
])
